# The guard of `cifar10-cpu` against an attacker without its weights. Run that first, to reuse its
# work, and train the attacker's model with `advjury fit --config cifar10-surrogate`.
base: cifar10-cpu
reuse: [cifar10-cpu, cifar10-adaptive]

suites:
  - transfer:
      base: transfer
      images: 300
      detectors: [veto]
      surrogate: {architecture: resnet20, checkpoint: runs/cifar10-surrogate/fit/last.ckpt}
