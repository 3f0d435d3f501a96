# DSS's Table 1 and Figures 5 and 6 for ResNet-50 on CIFAR-100, in full. For GPUs.
base: dss-cifar10-resnet50
data: {source: cifar100}
detectors: {eps: false, eps+dss: false}  # the paper has EPS on CIFAR-10 only
suites: [dss]

study:
  title: DSS with ResNet-50 on CIFAR-100 (Table 1; Figures 5 and 6)
  differences: >-
    The paper gives no recipe for the classifier or the inpainter, and no loop count or norm.
    Five-fold cross-validation on 7,000 test images replaces its one split. LID's neighbours come
    from a fixed bank.
  sweeps:
    disruption ratio: {dss-0.01: 0.01, dss-0.02: 0.02, dss: 0.03, dss-0.05: 0.05, dss-0.1: 0.1}
  published:
    dss:
      DSS, Table 1, CIFAR-100, ResNet-50:
        fs: {fgsm: 95.21, pgd: 99.02, cw: 82.22, deepfool: 71.02, square: 74.43, autoattack: 99.19}
        fs+dss: {fgsm: 99.1, pgd: 99.97, cw: 92.62, deepfool: 86.87, square: 90.4, autoattack: 99.98}
        kdbu: {fgsm: 91.35, pgd: 99.1, cw: 88.91, deepfool: 85.93, square: 86.31, autoattack: 98.81}
        kdbu+dss: {fgsm: 98.46, pgd: 99.95, cw: 94.34, deepfool: 90.31, square: 91.58, autoattack: 99.95}
        lid: {fgsm: 91.51, pgd: 93.69, cw: 70.42, deepfool: 58.96, square: 69.74, autoattack: 93.77}
        lid+dss: {fgsm: 98.99, pgd: 99.96, cw: 92.21, deepfool: 86.27, square: 90.22, autoattack: 99.95}
        mahalanobis: {fgsm: 99.74, pgd: 98.81, cw: 89.63, deepfool: 78.58, square: 87.77, autoattack: 99.4}
        mahalanobis+dss: {fgsm: 99.93, pgd: 99.98, cw: 94.64, deepfool: 89.14, square: 93.01, autoattack: 99.93}
        jtla: {fgsm: 83.07, pgd: 70.66, cw: 90.29, deepfool: 93.44, square: 90.52, autoattack: 74.46}
        jtla+dss: {fgsm: 98.76, pgd: 99.95, cw: 96.03, deepfool: 95.17, square: 94.18, autoattack: 99.94}
        libre: {fgsm: 80.58, pgd: 73.85, cw: 82.65, deepfool: 81.9, square: 81.33, autoattack: 66.57}
        libre+dss: {fgsm: 98.48, pgd: 99.94, cw: 93.24, deepfool: 86.53, square: 89.38, autoattack: 99.94}
        dss: {fgsm: 98.46, pgd: 99.94, cw: 92.02, deepfool: 86.26, square: 89.21, autoattack: 99.94}
