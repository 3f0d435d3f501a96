# `dss`, sized for a CPU: 150 Carlini-Wagner steps and 500 Square queries.
# For MNIST, use `{base: dss-light, eps: 0.3}`.
base: dss
name: dss
groups:
  cw: {steps: 75, rounds: 2, learning_rate: 0.1}
  square: {queries: 500}
  autoattack: {queries: 500}
