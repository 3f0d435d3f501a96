# `dss`, sized for a CPU: 150 Carlini-Wagner steps and 500 Square queries.
# For MNIST, use `{base: dss-light, eps: 0.3}`.
base: dss
name: dss
groups:
  cw: {steps: 50, rounds: 3, c: null, learning_rate: null}  # null: set for each image
  square: {queries: 500}
  autoattack: {queries: 500}
