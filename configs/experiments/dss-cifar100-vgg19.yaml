# DSS's Table 1 and Figure 5 for VGG19 on CIFAR-100, in full. For GPUs.
base: dss-cifar10-vgg19
data: {source: cifar100}
detectors: {eps: false, eps+dss: false}  # the paper has EPS on CIFAR-10 only
suites: [dss]

study:
  title: DSS with VGG19 on CIFAR-100 (Table 1; Figure 5)
  differences: >-
    The paper gives no recipe for the classifier or the inpainter, and no loop count or norm.
    Five-fold cross-validation on 7,000 test images replaces its one split. LID's neighbours come
    from a fixed bank.
  published:
    dss:
      DSS, Table 1, CIFAR-100, VGG19:
        fs: {fgsm: 75.59, pgd: 96.69, cw: 80.91, deepfool: 79.61, square: 77.44, autoattack: 97.03}
        fs+dss: {fgsm: 94.77, pgd: 99.81, cw: 94.24, deepfool: 88.73, square: 91.83, autoattack: 99.74}
        kdbu: {fgsm: 80.37, pgd: 95.09, cw: 87.51, deepfool: 87.03, square: 76.78, autoattack: 93.93}
        kdbu+dss: {fgsm: 94.79, pgd: 99.77, cw: 94.25, deepfool: 88.22, square: 91.66, autoattack: 99.61}
        lid: {fgsm: 94.19, pgd: 93.38, cw: 84.03, deepfool: 69.89, square: 75.81, autoattack: 93.95}
        lid+dss: {fgsm: 97.39, pgd: 99.84, cw: 94.53, deepfool: 88.46, square: 91.65, autoattack: 99.82}
        mahalanobis: {fgsm: 99.13, pgd: 98.62, cw: 92.88, deepfool: 87.03, square: 91.54, autoattack: 98.8}
        mahalanobis+dss: {fgsm: 99.24, pgd: 99.87, cw: 96.08, deepfool: 91.48, square: 94.64, autoattack: 99.85}
        jtla: {fgsm: 79.04, pgd: 65.45, cw: 88.89, deepfool: 87.94, square: 91.49, autoattack: 65.38}
        jtla+dss: {fgsm: 94.86, pgd: 99.73, cw: 95.38, deepfool: 91.75, square: 94.16, autoattack: 99.6}
        libre: {fgsm: 79.77, pgd: 53.74, cw: 80.22, deepfool: 84.49, square: 80.28, autoattack: 53.38}
        libre+dss: {fgsm: 94.83, pgd: 99.71, cw: 94.1, deepfool: 88.16, square: 91.67, autoattack: 99.6}
        dss: {fgsm: 94.69, pgd: 99.7, cw: 94.08, deepfool: 88.15, square: 91.59, autoattack: 99.6}
