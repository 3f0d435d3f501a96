# AGREE's Tables 6 and 7, in full: AGREE's members and NSS, trained at each of six budgets. For GPUs.
base: agree-svhn
detectors: [agree, nss]
suites: [mead]

repeat:
  shallow.attack.eps: &budgets [0.03125, 0.0625, 0.125, 0.25, 0.3125, 0.5]
  fitting.eps: *budgets

study:
  title: The training budget on SVHN (AGREE's Tables 6 and 7)
  differences: >-
    The official test images are divided: 2,000 to fit NSS, 1,000 to calibrate, the rest for results.
    The ROC is exact.
  published:
    mead:  # without the groups that our copy of the paper garbles
      AGREE, Tables 6 and 7, SVHN, ResNet-18, trained at 0.03125:
        agree:
          {l1-10: 74.4, l1-15: 76.0, l1-20: 77.3, l1-25: 78.2, l1-30: 78.8, l1-40: 79.7,
           l2-0.125: 82.2, l2-0.25: 75.7, l2-0.3125: 75.5, l2-0.5: 77.2, l2-1: 79.5, l2-1.5: 80.2,
           l2-2: 80.5, linf-0.03125: 74.3, linf-0.125: 78.9, linf-0.3125: 78.7, cw2: 59.7,
           hop: 96.1, spatial: 94.7}
        nss:
          {l1-5: 37.9, l1-20: 31.5, l1-30: 34.5, l1-40: 37.9, l2-0.125: 38.7, l2-0.25: 34.0,
           l2-0.3125: 32.6, l2-0.5: 31.4, l2-1: 37.4, l2-1.5: 40.0, l2-2: 42.1, linf-0.0625: 87.4,
           linf-0.25: 16.7, linf-0.3125: 4.7, cw2: 37.9, hop: 66.8, deepfool: 38.1, spatial: 89.3}
      AGREE, Tables 6 and 7, SVHN, ResNet-18, trained at 0.0625:
        agree:
          {l1-10: 72.8, l1-15: 75.7, l1-20: 77.9, l1-25: 79.4, l1-30: 80.4, l1-40: 81.6,
           l2-0.125: 80.6, l2-0.25: 74.0, l2-0.3125: 74.3, l2-0.5: 77.6, l2-1: 81.3, l2-1.5: 82.2,
           l2-2: 82.5, linf-0.03125: 75.8, linf-0.125: 80.8, linf-0.3125: 80.5, cw2: 57.2,
           hop: 95.6, spatial: 93.3}
        nss:
          {l1-5: 40.2, l1-20: 36.1, l1-30: 39.8, l1-40: 43.1, l2-0.125: 40.8, l2-0.25: 37.2,
           l2-0.3125: 36.1, l2-0.5: 35.9, l2-1: 42.5, l2-1.5: 46.3, l2-2: 49.8, linf-0.0625: 88.9,
           linf-0.25: 51.6, linf-0.3125: 41.3, cw2: 41.0, hop: 67.6, deepfool: 41.3, spatial: 91.2}
      AGREE, Tables 6 and 7, SVHN, ResNet-18, trained at 0.125:
        agree:
          {l1-10: 71.9, l1-15: 75.8, l1-20: 79.2, l1-25: 81.4, l1-30: 83.0, l1-40: 84.7,
           l2-0.125: 80.3, l2-0.25: 73.3, l2-0.3125: 73.9, l2-0.5: 78.6, l2-1: 84.3, l2-1.5: 85.6,
           l2-2: 85.9, linf-0.03125: 77.8, linf-0.125: 83.8, linf-0.3125: 83.1, cw2: 53.4,
           hop: 95.9, spatial: 89.9}
        nss:
          {l1-5: 37.2, l1-20: 35.7, l1-30: 40.6, l1-40: 43.4, l2-0.125: 37.6, l2-0.25: 34.6,
           l2-0.3125: 34.1, l2-0.5: 35.4, l2-1: 42.9, l2-1.5: 46.5, l2-2: 50.5, linf-0.0625: 87.5,
           linf-0.25: 52.0, linf-0.3125: 40.8, cw2: 39.5, hop: 60.3, deepfool: 39.7, spatial: 85.9}
      AGREE, Tables 6 and 7, SVHN, ResNet-18, trained at 0.25:
        agree:
          {l1-10: 73.0, l1-15: 78.9, l1-20: 83.6, l1-25: 87.0, l1-30: 89.3, l1-40: 92.6,
           l2-0.125: 80.2, l2-0.25: 74.0, l2-0.3125: 75.2, l2-0.5: 82.5, l2-1: 92.3, l2-1.5: 94.1,
           l2-2: 94.9, linf-0.03125: 81.4, linf-0.125: 89.2, linf-0.3125: 88.2, cw2: 54.2,
           hop: 96.0, spatial: 90.2}
        nss:
          {l1-5: 4.9, l1-20: 9.5, l1-30: 14.1, l1-40: 16.4, l2-0.125: 4.7, l2-0.25: 5.4,
           l2-0.3125: 6.1, l2-0.5: 8.9, l2-1: 16.0, l2-1.5: 17.2, l2-2: 18.7, linf-0.0625: 33.7,
           linf-0.25: 35.4, linf-0.3125: 12.7, cw2: 9.3, hop: 16.4, deepfool: 9.2, spatial: 19.9}
      AGREE, Tables 6 and 7, SVHN, ResNet-18, trained at 0.3125:
        agree:
          {l1-10: 71.9, l1-15: 77.3, l1-20: 82.2, l1-25: 85.7, l1-30: 88.1, l1-40: 91.1,
           l2-0.125: 80.1, l2-0.25: 72.6, l2-0.3125: 73.9, l2-0.5: 81.2, l2-1: 90.7, l2-1.5: 92.9,
           l2-2: 94.5, linf-0.03125: 80.1, linf-0.125: 88.4, linf-0.3125: 88.1, cw2: 51.1,
           hop: 95.9, spatial: 91.0}
        nss:
          {l1-5: 0.3, l1-20: 0.6, l1-30: 1.2, l1-40: 2.2, l2-0.125: 0.3, l2-0.25: 0.3,
           l2-0.3125: 0.4, l2-0.5: 0.5, l2-1: 2.1, l2-1.5: 2.8, l2-2: 3.2, linf-0.0625: 7.4,
           linf-0.25: 8.4, linf-0.3125: 1.7, cw2: 0.8, hop: 2.7, deepfool: 0.8, spatial: 4.2}
      AGREE, Tables 6 and 7, SVHN, ResNet-18, trained at 0.5:
        agree:
          {l1-10: 66.9, l1-15: 71.9, l1-20: 77.4, l1-25: 81.4, l1-30: 84.4, l1-40: 87.8,
           l2-0.125: 79.7, l2-0.25: 67.8, l2-0.3125: 70.6, l2-0.5: 76.3, l2-1: 87.1, l2-1.5: 89.9,
           l2-2: 90.7, linf-0.03125: 76.7, linf-0.125: 86.8, linf-0.3125: 86.7, cw2: 44.3,
           hop: 96.1, spatial: 91.1}
        nss:
          {l1-5: 0.0, l1-20: 0.1, l1-30: 0.1, l1-40: 0.3, l2-0.125: 0.0, l2-0.25: 0.0,
           l2-0.3125: 0.0, l2-0.5: 0.1, l2-1: 0.3, l2-1.5: 0.6, l2-2: 0.8, linf-0.0625: 2.5,
           linf-0.25: 3.0, linf-0.3125: 0.4, cw2: 0.1, hop: 0.7, deepfool: 0.1, spatial: 1.4}
