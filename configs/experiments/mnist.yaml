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
harmless: [noise, jpeg, brightness]
fitting:
  quantize: false  # the papers judge unrounded images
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

study:
  title: DSS with LeNet on MNIST, on 1,000 images (Table 2)
  differences: >-
    The paper gives no recipe for the classifier or the inpainter, and no loop count or norm.
    Five-fold cross-validation replaces its one split. LID's neighbours come from a fixed bank, and
    the inpainter also removes noise.
  published:
    dss:
      DSS, Table 2, MNIST, LeNet:
        fs: {fgsm: 75.07, pgd: 80.96, cw: 88.33, deepfool: 74.84, square: 74.18, autoattack: 97.2}
        kdbu: {fgsm: 98.99, pgd: 97.96, cw: 97.48, deepfool: 98.38, square: 99.34, autoattack: 77.01}
        lid: {fgsm: 92.6, pgd: 89.12, cw: 83.21, deepfool: 85.13, square: 93.78, autoattack: 92.85}
        mahalanobis: {fgsm: 99.45, pgd: 96.84, cw: 89.23, deepfool: 87.85, square: 98.84, autoattack: 96.88}
        jtla: {fgsm: 96.87, pgd: 97.44, cw: 99.81, deepfool: 99.87, square: 98.74, autoattack: 82.17}
        libre: {fgsm: 98.61, pgd: 96.54, cw: 97.49, deepfool: 97.62, square: 99.69, autoattack: 94.12}
        dss: {fgsm: 100.0, pgd: 100.0, cw: 99.11, deepfool: 99.85, square: 100.0, autoattack: 100.0}
