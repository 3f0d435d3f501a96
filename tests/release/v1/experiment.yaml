data: {source: bands.npz, held_out: 140, fit: 50, calibration: 30, reference: 30, test: 30}
batch_size: 15
trainer: {accelerator: cpu}

classifier: {architecture: lenet, epochs: 10, batch_size: 10, lr: 3e-3, validations: 1}
shallow: {epochs: 2, batch_size: 30, width: 4, optimizer: adam, validations: 1, attack: {eps: 0.2}}
inpainter: {epochs: 1, batch_size: 30, width: 2, levels: 2}

detectors:
  agree:
  dss: {loops: 2}
  margin:
  mahalanobis: {layers: [stage1, stage2]}

guard: {images: 10, detector: dss}
fitting:
  groups:
    linf: {attack: pgd, eps: 0.25, steps: 3}

suites:
  mead:
    groups:
      linf: {attack: [fgsm, pgd], eps: 0.25}
  dss:
    protocol: dss
    groups:
      fgsm: {attack: fgsm, eps: 0.25}
