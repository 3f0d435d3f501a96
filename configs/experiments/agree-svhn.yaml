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
    The ROC is exact. The authors' curve ends early where scores tie, which can understate both the
    AUROC and the FPR95 of their NSS.
  published:  # [AUROC, FPR95]
    mead:
      AGREE, Table 2, SVHN, ResNet-18:
        agree:
          {l1-5: [76.9, 79.0], l1-10: [73.0, 82.5], l1-15: [78.9, 72.5], l1-20: [83.6, 60.7],
           l1-25: [87.0, 48.6], l1-30: [89.3, 37.2], l1-40: [92.6, 20.0], l2-0.125: [80.2, 74.5],
           l2-0.25: [74.0, 81.7], l2-0.3125: [75.2, 79.4], l2-0.5: [82.5, 64.4], l2-1: [92.3, 24.7],
           l2-1.5: [94.1, 7.5], l2-2: [94.9, 5.3], linf-0.03125: [81.4, 64.9], linf-0.0625: [89.1, 33.3],
           linf-0.125: [89.2, 29.1], linf-0.25: [92.3, 16.4], linf-0.3125: [88.2, 33.1],
           linf-0.5: [92.9, 14.4], cw2: [54.2, 92.0], hop: [96.0, 10.2], deepfool: [94.9, 12.0],
           spatial: [90.2, 23.2]}
        nss:
          {l1-5: [40.2, 91.3], l1-10: [36.9, 91.3], l1-15: [35.6, 91.3], l1-20: [36.1, 91.3],
           l1-25: [37.8, 91.3], l1-30: [39.8, 91.3], l1-40: [43.1, 91.3], l2-0.125: [40.8, 91.3],
           l2-0.25: [37.2, 91.3], l2-0.3125: [36.1, 91.3], l2-0.5: [35.9, 91.3], l2-1: [42.5, 91.3],
           l2-1.5: [46.3, 91.3], l2-2: [49.8, 91.3], linf-0.03125: [86.3, 46.9], linf-0.0625: [88.9, 0.7],
           linf-0.125: [32.9, 91.3], linf-0.25: [51.6, 88.9], linf-0.3125: [41.3, 91.3],
           linf-0.5: [46.7, 86.7], cw2: [41.0, 91.3], hop: [67.6, 84.2], deepfool: [41.3, 91.3],
           spatial: [91.2, 0.2]}
