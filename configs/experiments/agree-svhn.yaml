# AGREE's Table 2 on SVHN, in full. For GPUs.
base: agree-cifar10
data: {source: svhn}
reuse: agree-svhn*

classifier: {flip: false}
shallow: {attack: {eps: 0.25}}
fitting: {eps: 0.0625}
suites: [mead]

study:
  title: AGREE on SVHN (Table 2)
  differences: >-
    The official test images are divided: 2,000 to fit NSS, 1,000 to calibrate, the rest for results.
    The ROC is exact.
  published:
    mead:
      AGREE, Table 2, SVHN, ResNet-18:
        agree:
          {l1-5: 76.9, l1-10: 73.0, l1-15: 78.9, l1-20: 83.6, l1-25: 87.0, l1-30: 89.3, l1-40: 92.6,
           l2-0.125: 80.2, l2-0.25: 74.0, l2-0.3125: 75.2, l2-0.5: 82.5, l2-1: 92.3, l2-1.5: 94.1,
           l2-2: 94.9, linf-0.03125: 81.4, linf-0.0625: 89.1, linf-0.125: 89.2, linf-0.25: 92.3,
           linf-0.3125: 88.2, linf-0.5: 92.9, cw2: 54.2, hop: 96.0, deepfool: 94.9, spatial: 90.2}
        nss:
          {l1-5: 40.2, l1-10: 36.9, l1-15: 35.6, l1-20: 36.1, l1-25: 37.8, l1-30: 39.8, l1-40: 43.1,
           l2-0.125: 40.8, l2-0.25: 37.2, l2-0.3125: 36.1, l2-0.5: 35.9, l2-1: 42.5, l2-1.5: 46.3,
           l2-2: 49.8, linf-0.03125: 86.3, linf-0.0625: 88.9, linf-0.125: 32.9, linf-0.25: 51.6,
           linf-0.3125: 41.3, linf-0.5: 46.7, cw2: 41.0, hop: 67.6, deepfool: 41.3, spatial: 91.2}
