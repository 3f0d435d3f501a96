# Attackers who know the detectors, beside ordinary ones. docs/reference/adaptive-attacks.md explains it.
# An adaptive attack without `against` runs once for each detector.
groups:
  linf-1:
    eps: 1/255
    attacks: &attacks
      - {attack: [fgsm, pgd], loss: [ace, kl, fr, gini]}
      - {attack: apgd}
      - {attack: penalised, alpha: [0.1, 1, 5, 10]}
      - {attack: selective, steps: [50, 300]}
      - {attack: joint, steps: 100}
      - {attack: [orthogonal, matching], steps: 300}
      - {attack: adaptive-square, queries: 2000}
  linf-2: {eps: 2/255, attacks: *attacks}
  linf-4: {eps: 4/255, attacks: *attacks}
  linf-8: {eps: 8/255, attacks: *attacks}
  # A check on the attacks: this budget must break every detector.
  linf-128:
    eps: 128/255
    attacks:
      - {attack: pgd}
      - {attack: [selective, matching], steps: 300, step_size: 4/255}
