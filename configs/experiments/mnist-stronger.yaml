# `agree-stronger` reduced. `mnist-hardening` has the ordinary shallow detectors to compare with.
base: mnist-hardening
shallow: {harden: {alpha: 0.1, authors_weights: true}}
detectors: [agree]
guard: {detector: agree}

suites:
  together-0.1:
    images: 200
    groups:
      linf-0.25: {attack: penalised, eps: 0.25, loss: [ace, kl, fr, gini]}
    penalised: {alpha: 0.1, authors_weights: true}

study:
  title: AGREE's stronger shallow detectors, reduced to MNIST (Table 8)
  differences: >-
    LeNet on 3,200 MNIST images, where the paper has ResNet-18 on CIFAR-10. PGD alone, with 10 steps
    of ε/4.
  published: agree-stronger
