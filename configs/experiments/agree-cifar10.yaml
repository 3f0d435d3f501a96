# AGREE's Tables 2, 3, 9 and 10 and Figures 1, 2 and 4, in full. For GPUs.
data: {source: cifar10, fit: 2000, calibration: 1000, reference: 0}
batch_size: 250
cache_attacks: true
reuse: agree-cifar10*

# The paper names no schedule, batch size or augmentation; those are the usual ones.
classifier:
  architecture: resnet18
  epochs: 100
  optimizer: sgd
  lr: 0.1
  weight_decay: 1e-5
  shift: 4
  flip: true
shallow: {epochs: 100, batch_size: 500, attack: {eps: 0.125}}

detectors:
  agree:
  nss:
  fs:
  # Table 3.
  agree+nss: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr, shallow-gini, nss]}
  agree+fs: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr, shallow-gini, fs]}
  # Figure 4.
  agree-three: {kind: agree, members: [shallow-ace, shallow-kl, shallow-fr]}

# What NSS learns from.
fitting:
  quantize: false  # as in the paper
  eps: 0.03125
  groups:
    pgd: {attack: pgd, steps: 100, step_size: 0.01}

suites:
  mead:
  single: {base: mead, one_at_a_time: true, detectors: [agree, agree-three, nss]}
  autoattack: {detectors: [agree]}

study:
  title: AGREE on CIFAR-10 (Tables 2, 3, 9 and 10; Figures 1, 2 and 4)
  differences: >-
    The official test images are divided: 2,000 to fit NSS, 1,000 to calibrate, 7,000 for results.
    The ROC is exact. A fifth member is calibrated by Platt scaling.
  published:  # [AUROC, FPR95]
    mead:
      AGREE, Table 2, CIFAR-10, ResNet-18:
        agree:
          {l1-5: [62.1, 87.1], l1-10: [56.8, 90.6], l1-15: [69.3, 84.4], l1-20: [78.7, 73.1],
           l1-25: [87.1, 50.8], l1-30: [90.3, 35.4], l1-40: [92.1, 26.4], l2-0.125: [63.9, 85.4],
           l2-0.25: [57.1, 90.5], l2-0.3125: [61.0, 88.9], l2-0.5: [79.4, 73.2], l2-1: [91.4, 26.4],
           l2-1.5: [91.9, 24.2], l2-2: [91.9, 24.1], linf-0.03125: [82.3, 59.7], linf-0.0625: [92.0, 29.6],
           linf-0.125: [88.9, 40.8], linf-0.25: [95.9, 8.8], linf-0.3125: [80.0, 61.1], linf-0.5: [94.6, 9.7],
           cw2: [53.4, 92.2], hop: [86.1, 49.1], deepfool: [81.9, 54.8], spatial: [82.7, 52.4]}
        nss:
          {l1-5: [48.5, 94.2], l1-10: [54.0, 90.3], l1-15: [58.8, 86.8], l1-20: [63.5, 82.3],
           l1-25: [67.7, 77.2], l1-30: [71.4, 73.4], l1-40: [76.1, 67.3], l2-0.125: [48.3, 94.3],
           l2-0.25: [53.2, 91.2], l2-0.3125: [55.8, 89.2], l2-0.5: [63.3, 82.6], l2-1: [76.4, 67.5],
           l2-1.5: [81.0, 63.0], l2-2: [82.6, 62.3], linf-0.03125: [83.0, 55.3], linf-0.0625: [96.0, 17.2],
           linf-0.125: [9.4, 99.9], linf-0.25: [97.3, 0.6], linf-0.3125: [63.2, 99.1],
           linf-0.5: [82.5, 100.0], cw2: [56.4, 90.8], hop: [66.1, 87.0], deepfool: [57.0, 91.7],
           spatial: [88.5, 38.8]}
    autoattack:
      AGREE, Table 9, CIFAR-10, ResNet-18:
        agree:
          {l1-5: [57.1, 88.4], l1-10: [67.1, 75.7], l1-15: [72.2, 66.7], l1-20: [72.7, 65.2],
           l1-25: [72.8, 65.6], l1-30: [73.4, 64.0], l1-40: [73.6, 64.0], l2-0.125: [67.4, 81.0],
           l2-0.25: [58.0, 89.0], l2-0.3125: [58.1, 88.8], l2-0.5: [69.4, 74.7], l2-1: [75.1, 61.6],
           l2-1.5: [76.1, 60.7], l2-2: [76.1, 60.5], linf-0.03125: [75.7, 61.0], linf-0.0625: [76.0, 60.7],
           linf-0.125: [76.8, 60.3], linf-0.25: [76.8, 60.0], linf-0.3125: [78.6, 57.6],
           linf-0.5: [76.1, 60.3]}
    single:  # without the cells that our copy of the paper garbles
      AGREE, Table 10, CIFAR-10, ResNet-18:
        agree:
          {l1-5-pgd-ace: [66.2, 83.6], l1-5-pgd-kl: [64.2, 85.7], l1-5-pgd-fr: [63.0, 87.1],
           l1-5-pgd-gini: [80.7, 58.4], l1-10-pgd-ace: [62.6, 87.5], l1-10-pgd-kl: [62.3, 88.2],
           l1-10-pgd-fr: [63.1, 86.5], l1-10-pgd-gini: [86.9, 46.0], l1-15-pgd-ace: [74.2, 81.4],
           l1-15-pgd-kl: [75.2, 80.6], l1-15-pgd-fr: [75.3, 79.4], l1-15-pgd-gini: [90.0, 31.1],
           l1-20-pgd-ace: [86.8, 65.3], l1-20-pgd-kl: [87.5, 63.1], l1-20-pgd-fr: [86.9, 63.3],
           l1-20-pgd-gini: [91.7, 31.2], l1-25-pgd-ace: [93.9, 38.4], l1-25-pgd-kl: [94.3, 36.2],
           l1-25-pgd-fr: [93.7, 41.1], l1-25-pgd-gini: [92.3, 28.9], l1-30-pgd-ace: [97.1, 12.3],
           l1-30-pgd-kl: [97.2, 12.6], l1-30-pgd-fr: [96.8, 15.9], l1-30-pgd-gini: [92.6, 27.9],
           l1-40-pgd-ace: [98.9, 1.0], l1-40-pgd-kl: [99.0, 1.0], l1-40-pgd-fr: [98.8, 1.0],
           l1-40-pgd-gini: [92.7, 27.4], l2-0.125-pgd-ace: [67.9, 81.1], l2-0.125-pgd-kl: [65.4, 84.3],
           l2-0.125-pgd-fr: [63.9, 86.6], l2-0.125-pgd-gini: [80.6, 58.4], l2-0.25-pgd-ace: [62.3, 87.5],
           l2-0.25-pgd-kl: [62.1, 88.0], l2-0.25-pgd-fr: [62.6, 87.6], l2-0.25-pgd-gini: [86.7, 46.5],
           l2-0.3125-pgd-ace: [66.5, 86.1], l2-0.3125-pgd-kl: [67.0, 85.9], l2-0.3125-pgd-fr: [67.8, 84.8],
           l2-0.3125-pgd-gini: [88.4, 42.2], l2-0.5-pgd-ace: [86.4, 67.1], l2-0.5-pgd-kl: [87.2, 64.5],
           l2-0.5-pgd-fr: [86.7, 64.0], l2-0.5-pgd-gini: [91.4, 31.4], l2-1-pgd-ace: [98.9, 0.9],
           l2-1-pgd-kl: [98.9, 0.9], l2-1-pgd-fr: [98.8, 0.9], l2-1-pgd-gini: [92.5, 27.2],
           l2-1.5-pgd-ace: [99.2, 0.9], l2-1.5-pgd-kl: [99.3, 0.9], l2-1.5-pgd-fr: [99.3, 0.7],
           l2-1.5-pgd-gini: [92.5, 27.2], l2-2-pgd-ace: [99.3, 0.8], l2-2-pgd-kl: [99.3, 0.8],
           l2-2-pgd-fr: [99.3, 0.9], l2-2-pgd-gini: [92.5, 27.2], linf-0.03125-pgd-ace: [99.1, 0.9],
           linf-0.03125-pgd-fr: [99.0, 0.9], linf-0.03125-pgd-gini: [94.8, 21.5],
           linf-0.0625-pgd-ace: [99.3, 0.8], linf-0.0625-pgd-kl: [99.3, 0.8], linf-0.0625-pgd-fr: [99.3, 0.8],
           linf-0.125-pgd-ace: [99.3, 0.7], linf-0.125-pgd-kl: [99.3, 0.9], linf-0.125-pgd-fr: [99.3, 0.8],
           linf-0.125-pgd-gini: [97.3, 7.3], linf-0.25-pgd-ace: [99.3, 0.7], linf-0.25-pgd-kl: [99.3, 0.9],
           linf-0.25-pgd-fr: [99.3, 0.8], linf-0.25-pgd-gini: [97.1, 7.3], linf-0.3125-pgd-ace: [99.3, 0.9],
           linf-0.3125-pgd-kl: [99.3, 0.8], linf-0.3125-pgd-fr: [99.3, 0.8],
           linf-0.3125-pgd-gini: [97.1, 7.4], linf-0.5-pgd-ace: [99.3, 0.8], linf-0.5-pgd-kl: [99.3, 0.8],
           linf-0.5-pgd-fr: [99.3, 0.8], linf-0.5-pgd-gini: [97.1, 7.3], linf-0.0625-fgsm-kl: [96.2, 18.7],
           linf-0.0625-fgsm-fr: [97.6, 10.3], linf-0.0625-fgsm-gini: [97.4, 11.9],
           linf-0.125-fgsm-ace: [99.3, 3.4], linf-0.125-fgsm-fr: [99.3, 2.5],
           linf-0.125-fgsm-gini: [99.3, 2.4], linf-0.25-fgsm-ace: [99.8, 0.6], linf-0.25-fgsm-kl: [99.7, 0.8],
           linf-0.25-fgsm-fr: 99.6, linf-0.25-fgsm-gini: [99.6, 1.1], linf-0.3125-fgsm-ace: [99.7, 0.9],
           linf-0.3125-fgsm-kl: [99.7, 0.9], linf-0.3125-fgsm-fr: [99.5, 1.5],
           linf-0.3125-fgsm-gini: [99.5, 1.5], linf-0.5-fgsm-ace: [99.0, 4.9], linf-0.5-fgsm-kl: [99.2, 2.7],
           linf-0.5-fgsm-fr: [99.2, 2.4], linf-0.5-fgsm-gini: [99.2, 2.4], linf-0.03125-bim-ace: [98.3, 4.6],
           linf-0.03125-bim-kl: [98.3, 4.4], linf-0.03125-bim-fr: [97.8, 7.2],
           linf-0.03125-bim-gini: [92.2, 32.6], linf-0.0625-bim-ace: [99.4, 0.8],
           linf-0.0625-bim-kl: [99.4, 0.9], linf-0.0625-bim-fr: [99.4, 0.8],
           linf-0.0625-bim-gini: [96.6, 13.1], linf-0.125-bim-ace: [99.3, 0.9],
           linf-0.125-bim-fr: [99.3, 0.8], linf-0.125-bim-gini: [97.8, 6.9], linf-0.125-square: [91.2, 39.6],
           linf-0.3125-cw: [80.7, 60.8]}
        nss:
          {l1-5-pgd-ace: [49.9, 93.5], l1-5-pgd-kl: [49.6, 93.0], l1-5-pgd-fr: [49.9, 93.3],
           l1-5-pgd-gini: [50.3, 93.2], l1-10-pgd-ace: [56.9, 88.4], l1-10-pgd-kl: [56.6, 88.3],
           l1-10-pgd-fr: [57.0, 88.1], l1-10-pgd-gini: [57.1, 88.8], l1-15-pgd-ace: [63.1, 83.0],
           l1-15-pgd-kl: [62.8, 83.1], l1-15-pgd-fr: [63.2, 82.5], l1-15-pgd-gini: [63.5, 84.0],
           l1-20-pgd-ace: [68.5, 77.1], l1-20-pgd-kl: [68.1, 77.3], l1-20-pgd-fr: [68.7, 76.4],
           l1-20-pgd-gini: [69.9, 77.6], l1-25-pgd-ace: [73.1, 71.1], l1-25-pgd-kl: [72.7, 71.8],
           l1-25-pgd-fr: [73.4, 70.9], l1-25-pgd-gini: [75.0, 71.4], l1-30-pgd-ace: [77.1, 64.5],
           l1-30-pgd-kl: [76.8, 65.1], l1-30-pgd-fr: [77.4, 65.2], l1-30-pgd-gini: [78.6, 67.3],
           l1-40-pgd-ace: [83.5, 52.7], l1-40-pgd-kl: [83.3, 53.5], l1-40-pgd-fr: [83.6, 52.7],
           l1-40-pgd-gini: [80.1, 64.9], l2-0.125-pgd-ace: [49.5, 93.8], l2-0.125-pgd-kl: [49.1, 93.5],
           l2-0.125-pgd-fr: [49.6, 93.5], l2-0.125-pgd-gini: [49.5, 94.3], l2-0.25-pgd-ace: [55.9, 89.1],
           l2-0.25-pgd-kl: [55.6, 89.2], l2-0.25-pgd-fr: [55.8, 89.4], l2-0.25-pgd-gini: [55.9, 89.8],
           l2-0.3125-pgd-ace: [59.4, 86.5], l2-0.3125-pgd-kl: [59.0, 86.6], l2-0.3125-pgd-fr: [59.3, 86.6],
           l2-0.3125-pgd-gini: [59.3, 87.7], l2-0.5-pgd-ace: [68.3, 77.4], l2-0.5-pgd-kl: [68.0, 77.4],
           l2-0.5-pgd-fr: [68.4, 77.2], l2-0.5-pgd-gini: [69.0, 78.7], l2-1-pgd-ace: [84.4, 50.6],
           l2-1-pgd-kl: [84.3, 50.5], l2-1-pgd-fr: [84.7, 50.7], l2-1-pgd-gini: [79.3, 66.8],
           l2-1.5-pgd-ace: [92.8, 28.7], l2-1.5-pgd-kl: [92.7, 28.9], l2-1.5-pgd-fr: [93.0, 27.3],
           l2-1.5-pgd-gini: [79.5, 66.5], l2-2-pgd-ace: [96.8, 13.9], l2-2-pgd-kl: [96.9, 13.1],
           l2-2-pgd-fr: [95.9, 17.2], l2-2-pgd-gini: [79.5, 66.5], linf-0.03125-pgd-ace: [92.3, 31.0],
           linf-0.03125-pgd-fr: [92.2, 30.7], linf-0.03125-pgd-gini: [89.0, 44.0],
           linf-0.0625-pgd-ace: [99.1, 3.3], linf-0.0625-pgd-kl: [99.1, 3.3], linf-0.0625-pgd-fr: [99.1, 3.6],
           linf-0.125-pgd-ace: [99.7, 0.6], linf-0.125-pgd-kl: [99.7, 0.6], linf-0.125-pgd-fr: [99.6, 0.6],
           linf-0.125-pgd-gini: [99.6, 0.6], linf-0.25-pgd-ace: [99.7, 0.6], linf-0.25-pgd-kl: [99.7, 0.6],
           linf-0.25-pgd-fr: [99.7, 0.6], linf-0.25-pgd-gini: [99.6, 0.6], linf-0.3125-pgd-ace: [99.7, 0.6],
           linf-0.3125-pgd-kl: [99.7, 0.6], linf-0.3125-pgd-fr: [99.7, 0.6],
           linf-0.3125-pgd-gini: [99.7, 0.6], linf-0.5-pgd-ace: [99.7, 0.6], linf-0.5-pgd-kl: [99.7, 0.6],
           linf-0.5-pgd-fr: [99.7, 0.6], linf-0.5-pgd-gini: [99.6, 0.6], linf-0.0625-fgsm-kl: [99.4, 1.4],
           linf-0.0625-fgsm-fr: [99.6, 0.6], linf-0.0625-fgsm-gini: [99.6, 0.6],
           linf-0.125-fgsm-ace: [99.7, 0.6], linf-0.125-fgsm-fr: [99.5, 0.6],
           linf-0.125-fgsm-gini: [99.5, 0.6], linf-0.25-fgsm-ace: [99.7, 0.6], linf-0.25-fgsm-kl: [99.7, 0.6],
           linf-0.25-fgsm-fr: 97.9, linf-0.25-fgsm-gini: [97.7, 0.6], linf-0.3125-fgsm-ace: [99.7, 0.6],
           linf-0.3125-fgsm-kl: [99.7, 0.6], linf-0.3125-fgsm-fr: [95.8, 0.6],
           linf-0.3125-fgsm-gini: [95.6, 0.6], linf-0.5-fgsm-ace: [99.7, 0.6], linf-0.5-fgsm-kl: [99.7, 0.6],
           linf-0.5-fgsm-fr: [84.9, 100.0], linf-0.5-fgsm-gini: [84.8, 100.0],
           linf-0.03125-bim-ace: [90.3, 37.7], linf-0.03125-bim-kl: [90.2, 38.1],
           linf-0.03125-bim-fr: [90.5, 37.0], linf-0.03125-bim-gini: [88.2, 45.1],
           linf-0.0625-bim-ace: [98.2, 7.5], linf-0.0625-bim-kl: [98.2, 7.5], linf-0.0625-bim-fr: [98.3, 7.3],
           linf-0.0625-bim-gini: [97.3, 12.9], linf-0.125-bim-ace: [99.6, 0.7],
           linf-0.125-bim-fr: [99.6, 0.7], linf-0.125-bim-gini: [99.3, 1.9], linf-0.125-square: [9.4, 99.9],
           linf-0.3125-cw: [64.6, 89.8]}
