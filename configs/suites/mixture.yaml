# The attacks that detectors learn from by default. Most are weak, since learning from weak attacks
# generalises best.
# The budgets suit 32×32 colour images. Each group takes the next 100 images of the split.
images: 100
groups:
  linf-1: {attack: [fgsm, pgd], eps: 1/255, loss: &losses [ace, gini]}
  linf-3: {attack: [fgsm, pgd], eps: 3/255, loss: *losses}
  linf-8: {attack: [fgsm, pgd], eps: 8/255, loss: *losses, random_start: true}
  linf-20: {attack: [fgsm, pgd], eps: 20/255, loss: *losses, random_start: true}
  linf-80: {attack: [fgsm, pgd], eps: 80/255, loss: *losses, random_start: true}
  l2-0.1: {attack: pgd, norm: 2, eps: 0.1, step_size: 0.05, loss: &three [ace, fr, gini]}
  l2-0.15: {attack: pgd, norm: 2, eps: 0.15, step_size: 0.08, loss: *three}
  l2-0.2: {attack: pgd, norm: 2, eps: 0.2, step_size: 0.1, loss: *three}
  l2-0.3: {attack: pgd, norm: 2, eps: 0.3, step_size: 0.1, loss: *three}
  l2-0.6: {attack: pgd, norm: 2, eps: 0.6, loss: *three}
  l2-1.5: {attack: pgd, norm: 2, eps: 1.5, loss: *three}
  l1-4: {attack: pgd, norm: 1, eps: 4, step_size: 2, loss: *three}
  l1-8: {attack: pgd, norm: 1, eps: 8, step_size: 4, loss: *three}
  l1-12: {attack: pgd, norm: 1, eps: 12, step_size: 4, loss: *three}
  l1-25: {attack: pgd, norm: 1, eps: 25, loss: *three}
  deepfool: {attack: deepfool, overshoot: [0.001, 0.02]}
  cw: {attack: cw, steps: 40, rounds: 1, confidence: [0, 8]}
  square: {attack: square, eps: [0.05, 0.15], queries: 100}
  hop: {attack: hop, queries: 400}
  spatial: {attack: spatial, shifts: 2, angles: 2, degrees: [20, 30]}
