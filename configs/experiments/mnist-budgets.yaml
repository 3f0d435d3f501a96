# `agree-cifar10-budgets` reduced: four training budgets, on the attacks of `mnist-agree`.
base: mnist-agree
shallow: {images: 5000, epochs: 80, validations: 1}
detectors: [agree, nss]

suites:
  mead: {only: [l1-40, l2-2, linf-0.125, linf-0.25, linf-0.5, deepfool]}
  single: false
  autoattack: false

repeat:
  shallow.attack.eps: &budgets [0.0625, 0.125, 0.25, 0.5]
  shallow.attack.step_size: [0.0625/4, 0.125/4, 0.25/4, 0.5/4]
  fitting.eps: *budgets

study:
  title: The training budget, reduced to MNIST (AGREE's Tables 4 to 7)
  differences: >-
    LeNet on MNIST, where the paper has ResNet-18 on CIFAR-10, so equal budgets are far weaker here.
    Fewer budgets, groups, attack steps and images.
  published: agree-cifar10-budgets
