# DSS's Table 1 and Figures 5 and 6 for ResNet-50 on CIFAR-10, in full. For GPUs.
base: dss-cifar10-vgg19
classifier: {architecture: resnet50}

detectors:
  dss-0.01: {kind: dss, ratio: 0.01}
  dss-0.02: {kind: dss, ratio: 0.02}
  dss-0.05: {kind: dss, ratio: 0.05}
  dss-0.1: {kind: dss, ratio: 0.1}

suites: [dss]

study:
  title: DSS with ResNet-50 on CIFAR-10 (Table 1; Figures 5 and 6)
  differences: >-
    The paper gives no recipe for the classifier or the inpainter, and no loop count or norm.
    Five-fold cross-validation on 7,000 test images replaces its one split. LID's neighbours come
    from a fixed bank, and EPS has a small denoiser in place of a diffusion model.
  sweeps:
    disruption ratio: {dss-0.01: 0.01, dss-0.02: 0.02, dss: 0.03, dss-0.05: 0.05, dss-0.1: 0.1}
  # Our copy of the paper heads this block CIFAR100, but it has EPS, which ran on CIFAR-10 only.
  # Two cells are left out, since they contradict the paper's means and the combined figures:
  # DSS on Square (99.98) and Mahalanobis on DeepFool (97.90).
  published:
    dss:
      DSS, Table 1, CIFAR-10, ResNet-50:
        fs: {fgsm: 89.36, pgd: 99.53, cw: 88.82, deepfool: 84.39, square: 79.96, autoattack: 99.57}
        fs+dss: {fgsm: 99.38, pgd: 100.0, cw: 98.41, deepfool: 96.36, square: 96.17, autoattack: 99.99}
        kdbu: {fgsm: 87.19, pgd: 99.46, cw: 94.8, deepfool: 96.63, square: 96.83, autoattack: 99.18}
        kdbu+dss: {fgsm: 99.2, pgd: 99.99, cw: 98.21, deepfool: 98.33, square: 98.22, autoattack: 99.98}
        lid: {fgsm: 93.98, pgd: 95.77, cw: 81.23, deepfool: 72.62, square: 74.14, autoattack: 96.25}
        lid+dss: {fgsm: 99.43, pgd: 99.99, cw: 98.28, deepfool: 96.24, square: 96.42, autoattack: 99.98}
        mahalanobis: {fgsm: 99.36, pgd: 95.09, cw: 91.34, square: 87.63, autoattack: 97.9}
        mahalanobis+dss: {fgsm: 99.87, pgd: 99.99, cw: 98.48, deepfool: 96.37, square: 96.74, autoattack: 99.99}
        jtla: {fgsm: 83.13, pgd: 68.34, cw: 93.82, deepfool: 98.14, square: 97.75, autoattack: 74.5}
        jtla+dss: {fgsm: 99.31, pgd: 99.99, cw: 99.12, deepfool: 98.97, square: 98.68, autoattack: 99.98}
        libre: {fgsm: 78.31, pgd: 58.14, cw: 88.33, deepfool: 90.18, square: 92.24, autoattack: 55.83}
        libre+dss: {fgsm: 99.19, pgd: 99.99, cw: 98.44, deepfool: 96.68, square: 96.6, autoattack: 99.98}
        eps: {fgsm: 66.4, pgd: 81.86, cw: 79.67, deepfool: 52.68, square: 50.33, autoattack: 95.98}
        eps+dss: {fgsm: 99.19, pgd: 100.0, cw: 98.46, deepfool: 95.99, square: 95.92, autoattack: 99.99}
        dss: {fgsm: 99.19, pgd: 99.99, cw: 98.22, deepfool: 95.97, autoattack: 99.98}
