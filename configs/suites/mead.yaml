# AGREE's Table 1 as its authors ran it: 24 groups, 134 attacks. Their FGSM and BIM start at
# random, their PGD-L1 is dense, and their spatial attack is one fixed transform.
name: mead
protocol: mead
groups:
  l1-5: {attack: pgd, norm: 1, eps: 5, steps: 100, step_size: 4, loss: &losses [ace, kl, fr, gini]}
  l1-10: {attack: pgd, norm: 1, eps: 10, steps: 100, step_size: 4, loss: *losses}
  l1-15: {attack: pgd, norm: 1, eps: 15, steps: 100, step_size: 4, loss: *losses}
  l1-20: {attack: pgd, norm: 1, eps: 20, steps: 100, step_size: 4, loss: *losses}
  l1-25: {attack: pgd, norm: 1, eps: 25, steps: 100, step_size: 4, loss: *losses}
  l1-30: {attack: pgd, norm: 1, eps: 30, steps: 100, step_size: 4, loss: *losses}
  l1-40: {attack: pgd, norm: 1, eps: 40, steps: 100, step_size: 4, loss: *losses}

  l2-0.125: {attack: pgd, norm: 2, eps: 0.125, steps: 100, step_size: 0.1, loss: *losses}
  l2-0.25: {attack: pgd, norm: 2, eps: 0.25, steps: 100, step_size: 0.1, loss: *losses}
  l2-0.3125: {attack: pgd, norm: 2, eps: 0.3125, steps: 100, step_size: 0.1, loss: *losses}
  l2-0.5: {attack: pgd, norm: 2, eps: 0.5, steps: 100, step_size: 0.1, loss: *losses}
  l2-1: {attack: pgd, norm: 2, eps: 1, steps: 100, step_size: 0.1, loss: *losses}
  l2-1.5: {attack: pgd, norm: 2, eps: 1.5, steps: 100, step_size: 0.1, loss: *losses}
  l2-2: {attack: pgd, norm: 2, eps: 2, steps: 100, step_size: 0.1, loss: *losses}

  linf-0.03125:
    - {attack: pgd, eps: 0.03125, steps: 100, step_size: 0.01, loss: *losses}
    - {attack: fgsm, eps: 0.03125, random_start: true, loss: *losses}
    - {attack: bim, eps: 0.03125, steps: 10, step_size: 0.01, random_start: true, loss: *losses}
  linf-0.0625:
    - {attack: pgd, eps: 0.0625, steps: 100, step_size: 0.01, loss: *losses}
    - {attack: fgsm, eps: 0.0625, random_start: true, loss: *losses}
    - {attack: bim, eps: 0.0625, steps: 20, step_size: 0.01, random_start: true, loss: *losses}
  linf-0.125:
    - {attack: pgd, eps: 0.125, steps: 100, step_size: 0.01, loss: *losses}
    - {attack: fgsm, eps: 0.125, random_start: true, loss: *losses}
    - {attack: bim, eps: 0.125, steps: 40, step_size: 0.01, random_start: true, loss: *losses}
    - {attack: square, eps: 0.125, queries: 200}
  linf-0.25:
    - {attack: pgd, eps: 0.25, steps: 100, step_size: 0.01, loss: *losses}
    - {attack: fgsm, eps: 0.25, random_start: true, loss: *losses}
    - {attack: bim, eps: 0.25, steps: 80, step_size: 0.01, random_start: true, loss: *losses}
  linf-0.3125:
    - {attack: pgd, eps: 0.3125, steps: 100, step_size: 0.01, loss: *losses}
    - {attack: fgsm, eps: 0.3125, random_start: true, loss: *losses}
    - {attack: bim, eps: 0.3125, steps: 100, step_size: 0.01, random_start: true, loss: *losses}
    - {attack: cw, norm: inf, eps: 0.3, steps: 200, learning_rate: 0.01}
  linf-0.5:
    - {attack: pgd, eps: 0.5, steps: 100, step_size: 0.01, loss: *losses}
    - {attack: fgsm, eps: 0.5, random_start: true, loss: *losses}
    - {attack: bim, eps: 0.5, steps: 160, step_size: 0.01, random_start: true, loss: *losses}

  cw2: {attack: cw, confidence: 10, steps: 100, rounds: 10, c: 0.01, learning_rate: 0.01}
  # 30 steps, as in the script that AGREE's authors credit.
  hop: {attack: hop, steps: 30, probes: 10, max_probes: 100}
  deepfool: {attack: deepfool, steps: 100, overshoot: 1e-6}
  spatial: {attack: spatial, rows: 0, columns: 3, degrees: 30, shifts: 1, angles: 1}
