data: {source: bands.npz, held_out: 140, fit: 30, calibration: 30, reference: 30, test: 20}
batch_size: 5
trainer: {accelerator: cpu}

classifier: {architecture: lenet, checkpoint: finished/classifier/weights.safetensors}
detectors: false
suites:
  worst:
    groups:
      linf: {attack: pgd, eps: 0.1, steps: 3}
