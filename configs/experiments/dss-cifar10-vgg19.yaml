# DSS's Tables 1 and 3 and Figures 3, 4 and 5 for VGG19 on CIFAR-10, in full. For GPUs.
data: {source: cifar10, fit: 500, calibration: 500, reference: 2000}
batch_size: 250
cache_attacks: true

# The paper gives no recipes. The classifier's is the usual one.
classifier:
  architecture: vgg19
  epochs: 200
  optimizer: sgd
  lr: 0.1
  weight_decay: 5e-4
  shift: 4
  flip: true
inpainter: {width: 32, epochs: 20, batch_size: 64}
libre: {epochs: 6}
score_network: {epochs: 20}

detectors:
  dss:
  fs:
  kdbu:
  lid:
  mahalanobis:
  jtla:
  libre:
  eps:
  margin:  # not in the paper: the control for attacks that stop at the boundary
  # Table 1's subscripts.
  fs+dss: {kind: fusion, members: [fs, dss], head: logistic}
  kdbu+dss: {kind: fusion, members: [kdbu, dss], head: logistic}
  lid+dss: {kind: fusion, members: [lid, dss], head: logistic}
  mahalanobis+dss: {kind: fusion, members: [mahalanobis, dss], head: logistic}
  jtla+dss: {kind: fusion, members: [jtla, dss], head: logistic}
  libre+dss: {kind: fusion, members: [libre, dss], head: logistic}
  eps+dss: {kind: fusion, members: [eps, dss], head: logistic}
  # Table 3 and Figure 5.
  dss-pixel: {kind: dss, space: pixel}
  dss-logit: {kind: dss, space: logit}
  dss-logit+fs+jtla: {kind: fusion, members: [dss-logit, fs, jtla], head: logistic}

# Only the guard is fitted on this: DSS's protocol fits its own heads.
guard: {detector: dss}
fitting:
  groups:
    linf: {attack: [fgsm, pgd], eps: 8/255}

suites:
  dss: {transfer_from: fgsm}
  intensity: {base: dss-intensity, detectors: [dss, fs, kdbu, lid, mahalanobis, jtla, libre, eps]}

study:
  title: DSS with VGG19 on CIFAR-10 (Tables 1 and 3; Figures 3, 4 and 5)
  differences: >-
    The paper gives no recipe for the classifier or the inpainter, and no loop count or norm.
    Five-fold cross-validation on 7,000 test images replaces its one split. LID's neighbours come
    from a fixed bank, and EPS has a small denoiser in place of a diffusion model.
  published:
    dss:
      DSS, Table 1, CIFAR-10, VGG19:
        fs: {fgsm: 79.57, pgd: 97.69, cw: 91.09, deepfool: 91.33, square: 88.47, autoattack: 97.68}
        fs+dss: {fgsm: 96.75, pgd: 99.78, cw: 97.55, deepfool: 96.12, square: 97.26, autoattack: 99.39}
        kdbu: {fgsm: 75.7, pgd: 97.89, cw: 92.35, deepfool: 85.14, square: 87.24, autoattack: 94.33}
        kdbu+dss: {fgsm: 96.63, pgd: 99.85, cw: 97.93, deepfool: 95.26, square: 97.01, autoattack: 99.49}
        lid: {fgsm: 96.12, pgd: 94.78, cw: 92.18, deepfool: 84.52, square: 91.08, autoattack: 90.72}
        lid+dss: {fgsm: 98.2, pgd: 99.8, cw: 97.64, deepfool: 95.77, square: 97.7, autoattack: 99.73}
        mahalanobis: {fgsm: 94.58, pgd: 99.54, cw: 87.0, deepfool: 80.51, square: 85.55, autoattack: 95.04}
        mahalanobis+dss: {fgsm: 97.71, pgd: 99.95, cw: 97.2, deepfool: 95.19, square: 97.18, autoattack: 99.8}
        jtla: {fgsm: 72.06, pgd: 57.32, cw: 89.08, deepfool: 83.62, square: 96.66, autoattack: 58.52}
        jtla+dss: {fgsm: 96.71, pgd: 99.44, cw: 98.02, deepfool: 96.05, square: 98.66, autoattack: 99.08}
        libre: {fgsm: 74.81, pgd: 63.16, cw: 83.15, deepfool: 85.83, square: 83.65, autoattack: 65.14}
        libre+dss: {fgsm: 96.7, pgd: 99.39, cw: 97.28, deepfool: 95.7, square: 97.21, autoattack: 99.1}
        eps: {fgsm: 76.82, pgd: 76.24, cw: 90.54, deepfool: 58.36, square: 51.16, autoattack: 83.87}
        eps+dss: {fgsm: 96.62, pgd: 99.39, cw: 98.86, deepfool: 95.18, square: 97.11, autoattack: 99.55}
        dss: {fgsm: 96.61, pgd: 99.39, cw: 97.16, deepfool: 95.17, square: 97.05, autoattack: 99.1}
    dss-from-fgsm:
      DSS, Table 3, CIFAR-10, VGG19:
        fs: {pgd: 94.26, cw: 90.5, deepfool: 90.55, square: 84.64, autoattack: 95.73, mean: 91.14}
        kdbu: {pgd: 2.73, cw: 85.6, deepfool: 85.14, square: 87.23, autoattack: 6.99, mean: 53.54}
        lid: {pgd: 82.65, cw: 87.58, deepfool: 69.33, square: 68.43, autoattack: 86.59, mean: 78.92}
        mahalanobis: {pgd: 29.83, cw: 89.34, deepfool: 76.05, square: 71.51, autoattack: 29.5, mean: 59.25}
        jtla: {pgd: 47.79, cw: 87.35, deepfool: 81.76, square: 94.78, autoattack: 52.16, mean: 72.77}
        libre: {pgd: 48.0, cw: 81.51, deepfool: 84.57, square: 82.09, autoattack: 47.57, mean: 68.75}
        eps: {pgd: 76.34, cw: 90.42, deepfool: 41.64, square: 51.16, autoattack: 83.87, mean: 68.68}
        dss-pixel: {pgd: 79.55, cw: 80.16, deepfool: 54.6, square: 74.71, autoattack: 79.65, mean: 73.73}
        dss-logit: {pgd: 95.58, cw: 90.2, deepfool: 88.51, square: 85.58, autoattack: 95.46, mean: 91.07}
        dss: {pgd: 94.35, cw: 91.16, deepfool: 75.29, square: 87.78, autoattack: 94.17, mean: 88.55}
        dss-logit+fs+jtla:
          {pgd: 95.65, cw: 95.99, deepfool: 94.62, square: 95.38, autoattack: 95.61, mean: 95.45}
