# `mnist-hardening` with an adversarially trained classifier in place of the hardened detector.
base: mnist-hardening
classifier: {attack: {attack: pgd, eps: 0.2, steps: 5, step_size: 0.06}}
detectors: [fusion: {members: cheap}]
guard: {detector: fusion}
