# AGREE's Table 2 on a published ResNet-56, small enough for two cores.
data: {source: cifar10, content_order: true, fit: 600, calibration: 150, reference: 0}

# Yerlan Idelbayev's network, which is as accurate as the paper's ResNet-18.
classifier:
  architecture: resnet56
  checkpoint: https://github.com/akamaster/pytorch_resnet_cifar10/raw/master/pretrained_models/resnet56-4bfd9763.th#sha256=4bfd97631478d6b638d2764fd2baff3edb1d7d82252d54439343b6596b9b5367
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]

# The paper's recipe on a tenth of its images; momentum makes up for the tenfold fewer steps.
shallow: {images: 5000, epochs: 100, batch_size: 500, momentum: 0.9, validations: 1, attack: {eps: 0.125}}

detectors:
  agree:
  nss:
  # Table 3.
  agree+nss: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr, shallow-gini, nss]}

# What NSS learns from, as in the paper.
fitting:
  quantize: false
  eps: 0.03125
  groups:
    pgd: {attack: pgd, steps: 100, step_size: 0.01}

# Two processes use two cores better than two threads do.
trainer: {accelerator: cpu, devices: 2}
batch_size: 50
guard: {detector: agree, images: 100}

suites:
  mead: {base: mead-light, images: 200}

study:
  title: AGREE on CIFAR-10 with a ResNet-56 (Table 2)
  differences: >-
    A ResNet-56 of the same accuracy replaces the paper's ResNet-18. The attacks take fewer steps, on
    200 test images. The shallow detectors learn from 5,000 images, and NSS from 600. The ROC is exact.
  published: [agree-cifar10]
