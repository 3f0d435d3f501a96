# `agree-cifar10` reduced: the LeNet and shallow detectors of `mnist`, under lighter attacks.
base: mnist
harmless: false
reuse: mnist*

detectors:
  - agree
  - nss
  - fs
  - agree+nss: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr, shallow-gini, nss]}
  - agree+fs: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr, shallow-gini, fs]}
  - agree-three: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr]}

# As in the paper, NSS learns from one attack, weaker than the shallow detectors'.
guard: {detector: agree}
fitting:
  eps: 0.125
  images: null
  only: [pgd]
  groups:
    pgd: pgd

# The paper's smallest budgets are left out, since they fool a LeNet on hardly any digit.
suites:
  - mead:
      base: mead-light
      images: 400
      only:
        [l1-20, l1-30, l1-40, l2-1, l2-1.5, l2-2, linf-0.0625, linf-0.125, linf-0.25, linf-0.3125,
         linf-0.5, cw2, hop, deepfool, spatial]
  - single:
      base: mead-light
      images: 400
      only: [l1-40, l2-2, linf-0.125, linf-0.5]
      one_at_a_time: true
      detectors: [agree, agree-three, nss]
  - autoattack:
      base: autoattack-light
      images: 200
      only: [l1-20, l1-40, l2-1, l2-2, linf-0.125, linf-0.25]
      detectors: [agree]

study:
  title: AGREE, reduced to MNIST (Tables 2, 3, 9 and 10; Figures 1, 2 and 4)
  differences: >-
    LeNet on MNIST, where the paper has ResNet-18 on CIFAR-10, so equal budgets are far weaker here.
    Fewer groups, attack steps and images. The shallow detectors learn at 0.3, and NSS at 0.125.
  published: agree-cifar10
