# LeNet on all of MNIST, and every detector under DSS's six attacks.
data: {source: mnist, fit: 2000, calibration: 1000, reference: 1000}
cache_attacks: true

classifier: {architecture: lenet, epochs: 6, shift: 2, lr: 3e-3}
shallow:
  images: 10000
  epochs: 40
  batch_size: 500
  optimizer: adam
  lr: 2e-3
  schedule: cosine
  validations: 2
  attack: {eps: 0.3, steps: 5, step_size: 0.075}
inpainter: {width: 8, noise: 0.4, images: 30000, epochs: 1, batch_size: 16}
libre: {images: 20000, epochs: 1, batch_size: 64, eps: 0.3}
score_network: {images: 10000, epochs: 1, batch_size: 32, width: 16}

detectors:
  agree:
  dss: {norms: [1, 2, inf]}
  nss:
  fs:
  kdbu:
  lid:
  mahalanobis:
  jtla:
  libre:
  eps:
  margin:
  fusion:
  agree-all:

# Only the guard is fitted on these: DSS's protocol fits its own heads.
guard: {detector: fusion}
fitting:
  images: 250
  groups:
    linf-0.1: {attack: [fgsm, bim], eps: 0.1, loss: &losses [ace, gini]}
    linf-0.25: {attack: [fgsm, pgd], eps: 0.25, loss: *losses}
    l2-1.5: {attack: pgd, norm: 2, eps: 1.5, loss: *losses}
    l2-2.5: {attack: pgd, norm: 2, eps: 2.5, loss: *losses}
    l1-30: {attack: pgd, norm: 1, eps: 30, loss: *losses}
    deepfool: deepfool
    cw: {attack: cw, steps: 50, rounds: 1}
    square: {attack: square, eps: 0.3, queries: 300}

suites:
  dss: {base: dss, eps: 0.3, images: 1000}
