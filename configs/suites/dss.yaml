# DSS's six attacks, with torchattacks' defaults where its paper gives no setting.
# For MNIST, use `{base: dss, eps: 0.3}`.
name: dss
protocol: dss
eps: 8/255
groups:
  fgsm: {attack: fgsm}
  pgd: {attack: pgd, steps: 10}  # each eps/4
  # 500 steps in two rounds, since c = 1 alone is too small for some MNIST digits.
  cw: {attack: cw, steps: 250, rounds: 2, c: 1, learning_rate: 0.02}  # decays, with mean 0.01
  deepfool: {attack: deepfool, steps: 50, overshoot: 0.02}
  square: {attack: square, queries: 5000}
  autoattack: {attack: autoattack, steps: 10, queries: 5000}
