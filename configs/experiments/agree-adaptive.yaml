# AGREE's Tables 11 and 12, in full. For GPUs.
base: agree-cifar10
reuse: agree-*
detectors: [agree]

suites:
  - together-0.1: &suite
      base: mead-adaptive
      penalised: {alpha: 0.1}
  - together-1: {<<: *suite, penalised: {alpha: 1}}
  - together-5: {<<: *suite, penalised: {alpha: 5}}
  - together-10: {<<: *suite, penalised: {alpha: 10}}
  - singly-0.1:
      <<: *suite
      penalised: {alpha: 0.1, against: &each [shallow-ace, shallow-kl, shallow-fr, shallow-gini]}
  - singly-1: {<<: *suite, penalised: {alpha: 1, against: *each}}
  - singly-5: {<<: *suite, penalised: {alpha: 5, against: *each}}
  - singly-10: {<<: *suite, penalised: {alpha: 10, against: *each}}

study:
  title: AGREE under its paper's adaptive attack (Tables 11 and 12)
  differences: >-
    The penalty is per image for all four losses. Attacked singly, each detector meets every loss.
    Square and CWi are not adaptive.
  published:
    singly-0.1:
      AGREE, Table 11, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 61.3, l1-10: 53.1, l1-15: 51.5, l1-20: 53.4, l1-25: 54.0, l1-30: 54.5, l1-40: 54.4,
           l2-0.125: 61.4, l2-0.25: 52.9, l2-0.3125: 51.6, l2-0.5: 52.8, l2-1: 52.7, l2-1.5: 53.9,
           l2-2: 54.6, linf-0.03125: 45.3, linf-0.0625: 44.3, linf-0.5: 62.1, linf-0.125: 48.6,
           linf-0.3125: 56.6}
    singly-1:
      AGREE, Table 11, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 61.2, l1-10: 54.4, l1-15: 54.7, l1-20: 55.9, l1-25: 56.7, l1-30: 56.6, l1-40: 57.7,
           l2-0.125: 62.4, l2-0.25: 55.0, l2-0.3125: 54.1, l2-0.5: 55.3, l2-1: 57.3, l2-1.5: 57.9,
           l2-2: 59.3, linf-0.03125: 46.0, linf-0.0625: 49.8, linf-0.5: 54.9, linf-0.125: 54.9,
           linf-0.3125: 56.3}
    singly-5:
      AGREE, Table 11, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 63.1, l1-10: 60.0, l1-15: 64.1, l1-20: 66.7, l1-25: 67.8, l1-30: 68.9, l1-40: 69.4,
           l2-0.125: 63.7, l2-0.25: 60.6, l2-0.3125: 62.2, l2-0.5: 66.2, l2-1: 69.0, l2-1.5: 70.5,
           l2-2: 72.3, linf-0.03125: 54.5, linf-0.0625: 59.7, linf-0.5: 66.1, linf-0.125: 61.9,
           linf-0.3125: 66.1}
    singly-10:
      AGREE, Table 11, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 62.6, l1-10: 60.6, l1-15: 65.7, l1-20: 69.4, l1-25: 71.1, l1-30: 71.9, l1-40: 72.9,
           l2-0.125: 63.9, l2-0.25: 61.5, l2-0.3125: 63.7, l2-0.5: 68.8, l2-1: 72.1, l2-1.5: 74.1,
           l2-2: 75.6, linf-0.03125: 57.4, linf-0.0625: 64.3, linf-0.5: 68.9, linf-0.125: 66.3,
           linf-0.3125: 69.2}
    together-0.1:
      AGREE, Table 12, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 61.2, l1-10: 50.5, l1-15: 47.3, l1-20: 47.1, l1-25: 47.8, l1-30: 48.8, l1-40: 49.1,
           l2-0.125: 62.4, l2-0.25: 51.2, l2-0.3125: 56.0, l2-0.5: 46.8, l2-1: 47.2, l2-1.5: 47.5,
           l2-2: 49.0, linf-0.03125: 40.2, linf-0.0625: 37.9, linf-0.25: 36.5, linf-0.5: 36.7,
           linf-0.125: 38.5, linf-0.3125: 37.2}
    together-1:
      AGREE, Table 12, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 63.6, l1-10: 55.9, l1-15: 53.8, l1-20: 54.2, l1-25: 55.0, l1-30: 55.8, l1-40: 56.8,
           l2-0.125: 65.0, l2-0.25: 56.3, l2-0.3125: 57.9, l2-0.5: 54.6, l2-1: 57.8, l2-1.5: 59.9,
           l2-2: 62.8, linf-0.03125: 47.6, linf-0.0625: 47.0, linf-0.25: 47.4, linf-0.5: 46.0,
           linf-0.125: 46.8, linf-0.3125: 46.7}
    together-5:
      AGREE, Table 12, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 65.8, l1-10: 60.1, l1-15: 62.0, l1-20: 64.2, l1-25: 66.5, l1-30: 67.4, l1-40: 68.6,
           l2-0.125: 66.9, l2-0.25: 60.6, l2-0.3125: 65.3, l2-0.5: 64.5, l2-1: 69.9, l2-1.5: 73.2,
           l2-2: 75.6, linf-0.03125: 60.6, linf-0.0625: 61.9, linf-0.25: 62.5, linf-0.5: 61.6,
           linf-0.125: 60.1, linf-0.3125: 60.9}
    together-10:
      AGREE, Table 12, CIFAR-10, ResNet-18:
        agree:
          {l1-5: 66.3, l1-10: 61.1, l1-15: 63.7, l1-20: 66.8, l1-25: 68.8, l1-30: 70.4, l1-40: 72.5,
           l2-0.125: 67.2, l2-0.25: 61.6, l2-0.3125: 66.7, l2-0.5: 66.8, l2-1: 73.1, l2-1.5: 76.5,
           l2-2: 79.5, linf-0.03125: 65.0, linf-0.0625: 65.8, linf-0.25: 65.4, linf-0.5: 66.0,
           linf-0.125: 61.9, linf-0.3125: 64.1}
