# The demo's classifier and `fusion`, beside a `fusion` that was fitted on attacks against itself.
# `mnist-stronger` and `mnist-robust` change one other thing each, and meet the same attacks.
base: demo
harmless: false
reuse: [demo, mnist-*]

detectors:
  - agree
  - fusion: {members: cheap}
  - hardened:
      kind: fusion
      members: cheap
      harden: {rounds: 4, images: 200, attacks: {attack: selective, eps: [0.1, 0.2], steps: 40}}
guard: {detector: hardened}

suites:
  dss: false
  adaptive:
    images: 100
    detectors: null
    binarization: 0
    groups:
      linf-0.2:
        eps: 0.2
        attacks:
          - {attack: pgd, steps: 40, loss: [ace, gini]}
          - {attack: penalised, alpha: 0.1, loss: [ace, gini]}
          - {attack: [selective, matching], steps: 100}
          - joint
          - {attack: adaptive-square, queries: 2000}
      linf-0.3: false  # the demo's, whose short attacks would flatter the hardened detector
