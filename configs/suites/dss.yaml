# DSS's six attacks, with torchattacks' defaults where its paper gives no setting.
# For MNIST, use `{base: dss, eps: 0.3}`.
name: dss
protocol: dss
eps: 8/255
groups:
  fgsm: {attack: fgsm}
  pgd: {attack: pgd, steps: 10}  # each eps/4
  cw: {attack: cw, steps: 500, rounds: 1, c: 1, learning_rate: 0.01}
  deepfool: {attack: deepfool, steps: 50, overshoot: 0.02}
  square: {attack: square, queries: 5000}
  autoattack: {attack: autoattack, steps: 10, queries: 5000}
