# Every stage in a few seconds. Its figures mean nothing.
data: {source: sample, held_out: 240, fit: 80, calibration: 40, reference: 40, test: 50}
batch_size: 20

classifier: {architecture: lenet, images: 640, epochs: 2, batch_size: 32, lr: 4e-3}
shallow: {images: 120, epochs: 3, batch_size: 40, width: 32, optimizer: adam, validations: 1, attack: {eps: 0.4}}
inpainter: {images: 128, epochs: 1, batch_size: 32, width: 4, levels: 2}

detectors:
  agree:
  dss: {loops: 2}

guard: {images: 20}
fitting:
  groups:
    linf: {attack: pgd, eps: 0.2, steps: 3}

suites:
  mead:
    groups:
      linf-0.2: {attack: [fgsm, pgd], eps: 0.2, loss: [ace, kl]}
      l2-2: {attack: pgd, norm: 2, eps: 2, steps: 3, loss: [fr, gini]}
  dss:
    protocol: dss
    eps: 0.3
    groups:
      fgsm: fgsm
