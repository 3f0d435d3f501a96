data: {source: bands.npz, held_out: 140}
batch_size: 15
trainer: {accelerator: cpu}

classifier: {architecture: lenet, epochs: 10, batch_size: 10, lr: 3e-3, validations: 1}

detectors:
  fusion: {members: [margin, nss], width: 4, epochs: 5}
  nss: {head: logistic}
  both: {kind: veto, together: [fusion, margin]}
harmless: [noise, blur]

guard: {images: 10, detector: both}
fitting:
  groups:
    linf: {attack: pgd, eps: 64/255, steps: 3}
    deepfool: deepfool

suites:
  mead:
    detectors: [both]
    images: 20
    quantize: true
    groups:
      linf: {attack: [fgsm, pgd], eps: 64/255}
