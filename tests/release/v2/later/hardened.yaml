data: {source: bands.npz, held_out: 140, fit: 30, calibration: 30, reference: 30, test: 10}
batch_size: 5
trainer: {accelerator: cpu}
cache_attacks: true

classifier: {architecture: lenet, checkpoint: finished/classifier/weights.safetensors}
detectors:
  margin:
  fs: {nlm_window: 3}
  fusion:
    members: [margin, fs]
    head: logistic
    harden: {rounds: 1, images: 5, attacks: {attack: selective, eps: 0.25, steps: 2}}

guard: {images: 5, detector: fusion}
fitting:
  images: 5
  groups:
    linf: {attack: fgsm, eps: 0.25}

suites:
  mead:
    groups:
      linf:
        - {attack: mi-fgsm, eps: 0.25, steps: 2, surrogate: {checkpoint: fits/classifier/fit/last.ckpt, min_accuracy: 0}}
        - {attack: pgd, eps: 0.25, steps: 3, target: least-likely, restarts: 2}
  dss:
    protocol: dss
    detectors: [margin]
    groups:
      fgsm: {attack: fgsm, eps: 0.25}
