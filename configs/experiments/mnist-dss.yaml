# DSS's Tables 1 and 3 and Figures 3 to 6, reduced: the networks and attacks of `mnist`.
base: mnist
harmless: false
reuse: mnist*

detectors:
  agree: false
  agree-all: false
  fusion: false
  nss: false
  # Table 1's subscripts.
  fs+dss: {kind: fusion, members: [fs, dss], head: logistic}
  kdbu+dss: {kind: fusion, members: [kdbu, dss], head: logistic}
  lid+dss: {kind: fusion, members: [lid, dss], head: logistic}
  mahalanobis+dss: {kind: fusion, members: [mahalanobis, dss], head: logistic}
  jtla+dss: {kind: fusion, members: [jtla, dss], head: logistic}
  libre+dss: {kind: fusion, members: [libre, dss], head: logistic}
  eps+dss: {kind: fusion, members: [eps, dss], head: logistic}
  # Table 3 and Figure 5.
  dss-pixel: {kind: dss, norms: &norms [1, 2, inf], space: pixel}
  dss-logit: {kind: dss, norms: *norms, space: logit}
  dss-logit+fs+jtla: {kind: fusion, members: [dss-logit, fs, jtla], head: logistic}
  # Figure 6.
  dss-0.01: {kind: dss, norms: *norms, ratio: 0.01}
  dss-0.02: {kind: dss, norms: *norms, ratio: 0.02}
  dss-0.05: {kind: dss, norms: *norms, ratio: 0.05}
  dss-0.1: {kind: dss, norms: *norms, ratio: 0.1}

guard: {detector: dss}
fitting: {only: [linf-0.1]}

suites:
  dss: {images: 500, transfer_from: fgsm}
  # Figure 4. Carlini-Wagner sets c and its learning rate for each image, or short runs would fail.
  intensity:
    protocol: dss
    images: 300
    detectors: [dss, fs, kdbu, lid, mahalanobis, jtla, libre, eps]
    groups:
      pgd-0.075: {attack: pgd, eps: 0.075}
      pgd-0.15: {attack: pgd, eps: 0.15}
      pgd-0.225: {attack: pgd, eps: 0.225}
      pgd-0.3: {attack: pgd, eps: 0.3}
      pgd-0.45: {attack: pgd, eps: 0.45}
      cw-10: {attack: cw, steps: 10, rounds: 1}
      cw-50: {attack: cw, steps: 50, rounds: 1}
      cw-500: {attack: cw, steps: 500, rounds: 1}

study:
  title: DSS, reduced to MNIST (Tables 1 and 3; Figures 3 to 6)
  differences: >-
    LeNet on 500 MNIST images, where Tables 1 and 3 and the figures have larger networks on CIFAR.
    Five-fold cross-validation replaces the paper's one split, and the inpainter also removes noise.
  sweeps:
    disruption ratio: {dss-0.01: 0.01, dss-0.02: 0.02, dss: 0.03, dss-0.05: 0.05, dss-0.1: 0.1}
  published: [mnist, dss-cifar10-vgg19]
