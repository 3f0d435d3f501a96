# Everything from scratch on 5,000 MNIST images, in a couple of minutes on a CPU.
data: {source: sample, held_out: 1800, fit: 800, calibration: 400, reference: 0, test: 600}

classifier: {architecture: lenet, epochs: 20, batch_size: 64, shift: 2, lr: 3e-3}
inpainter: {width: 8, noise: 0.4, epochs: 3, batch_size: 16, validations: 1}
shallow:
  images: 2000
  epochs: 30
  batch_size: 200
  optimizer: adam
  lr: 2e-3
  schedule: cosine
  validations: 2
  attack: {eps: 0.25, steps: 5, step_size: 0.0625}

witness: {eps: 0.15, epochs: 10, batch_size: 64, optimizer: adam, lr: 3e-3, validations: 1}

detectors: [agree, dss, witness, {fusion: {epochs: 12}}, agree-all, veto]
harmless: [noise, jpeg, brightness]

guard: {images: 200}

# What the heads learn from: each group takes the next 130 images of the fit split.
fitting:
  images: 130
  groups:
    linf-0.1: {attack: [fgsm, bim], eps: 0.1, loss: [ace, gini]}
    linf-0.25: {attack: [fgsm, pgd], eps: 0.25, loss: [ace, gini]}
    l2-1.5: {attack: pgd, norm: 2, eps: 1.5, loss: [ace, gini]}
    l2-2.5: {attack: pgd, norm: 2, eps: 2.5, loss: [ace, gini]}
    l1-20: {attack: pgd, norm: 1, eps: 20, loss: [ace, gini]}
    l1-50: {attack: pgd, norm: 1, eps: 50, loss: [ace, gini]}

suites:
  mead:
    images: 200
    quantize: true
    groups:
      linf-0.2: {attack: [fgsm, pgd], eps: 0.2, random_start: true, loss: [ace, kl, fr, gini]}
      l2-2: {attack: pgd, norm: 2, eps: 2, loss: [ace, kl, fr, gini]}
      l1-40: {attack: pgd, norm: 1, eps: 40, loss: [ace, kl, fr, gini]}
  dss: {base: dss-light, eps: 0.3, only: [fgsm, pgd, deepfool], images: 300}
  adaptive:
    images: 20
    detectors: [agree]  # and the guard's, which is always attacked
    binarization: 3
    groups:
      linf-0.2: {eps: 0.2, attacks: &attacks [pgd, {attack: joint, steps: 20, targets: 2}]}
      linf-0.3: {eps: 0.3, attacks: *attacks}
