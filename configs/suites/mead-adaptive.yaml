# The groups of AGREE's Tables 11 and 12 as its authors ran them: `mead` with their adaptive attacks,
# which take fewer steps. Set α and the target under `penalised`, and add `authors_weights: true` there
# to compare with the published figures.
groups:
  l1-5:
    eps: 5
    attacks: &l1 {attack: penalised, norm: 1, step_size: 4, loss: &losses [ace, kl, fr, gini]}
  l1-10: {eps: 10, attacks: *l1}
  l1-15: {eps: 15, attacks: *l1}
  l1-20: {eps: 20, attacks: *l1}
  l1-25: {eps: 25, attacks: *l1}
  l1-30: {eps: 30, attacks: *l1}
  l1-40: {eps: 40, attacks: *l1}
  l2-0.125:
    eps: 0.125
    attacks: &l2 {attack: penalised, norm: 2, step_size: 0.1, loss: *losses}
  l2-0.25: {eps: 0.25, attacks: *l2}
  l2-0.3125: {eps: 0.3125, attacks: *l2}
  l2-0.5: {eps: 0.5, attacks: *l2}
  l2-1: {eps: 1, attacks: *l2}
  l2-1.5: {eps: 1.5, attacks: *l2}
  l2-2: {eps: 2, attacks: *l2}
  linf-0.03125:
    eps: 0.03125
    attacks:
      - &pgd {attack: penalised, name: pgd, step_size: 0.01, loss: *losses}
      - {<<: *pgd, name: fgsm, steps: 1, step_size: 0.03125}
      - {<<: *pgd, name: bim, steps: 10}
  linf-0.0625:
    eps: 0.0625
    attacks:
      - *pgd
      - {<<: *pgd, name: fgsm, steps: 1, step_size: 0.0625}
      - {<<: *pgd, name: bim, steps: 20}
  linf-0.125:
    eps: 0.125
    attacks:
      - *pgd
      - {<<: *pgd, name: fgsm, steps: 1, step_size: 0.125}
      - {<<: *pgd, name: bim, steps: 40}
      - {attack: penalised-square, name: square, queries: 100}
  linf-0.25:
    eps: 0.25
    attacks:
      - *pgd
      - {<<: *pgd, name: fgsm, steps: 1, step_size: 0.25}
      - {<<: *pgd, name: bim, steps: 80}
  linf-0.3125:
    eps: 0.3125
    attacks:
      - *pgd
      - {<<: *pgd, name: fgsm, steps: 1, step_size: 0.3125}
      - {<<: *pgd, name: bim, steps: 100}
      - {attack: penalised-cw, name: cw, eps: 0.3, steps: 50, learning_rate: 0.01}
  linf-0.5:
    eps: 0.5
    attacks:
      - *pgd
      - {<<: *pgd, name: fgsm, steps: 1, step_size: 0.5}
      - {<<: *pgd, name: bim, steps: 160}
