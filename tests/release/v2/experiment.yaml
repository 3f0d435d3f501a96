data: {source: bands.npz, held_out: 140, fit: 50, calibration: 30, reference: 30, test: 30}
batch_size: 15
trainer: {accelerator: cpu}

classifier: {architecture: lenet, epochs: 10, batch_size: 10, lr: 3e-3, validations: 1}
witness: {eps: 0.1, shift: 0, epochs: 3, batch_size: 20, momentum: 0, lr: 0.01, validations: 1}

detectors:
  veto:
  fusion: {members: witnessed, width: 4, epochs: 5}
  nss: {head: logistic}
  mahalanobis: {layers: [stage1, stage2]}
harmless: [noise]

guard: {images: 10, detector: veto}
fitting:
  groups:
    linf: {attack: pgd, eps: 0.25, steps: 3}

suites:
  mead:
    detectors: [veto]
    groups:
      linf: {attack: [fgsm, pgd], eps: 0.25}
  adaptive:
    images: 10
    detectors: [veto]
    binarization: 1
    groups:
      linf: {attack: joint, eps: 0.25, steps: 3, targets: 1}
