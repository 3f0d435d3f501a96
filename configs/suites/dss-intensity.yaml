# DSS's Figure 4: PGD at seven radii, and Carlini-Wagner at seven lengths.
protocol: dss
groups:
  pgd-1: {attack: pgd, eps: 1/255, steps: 10}
  pgd-2: {attack: pgd, eps: 2/255, steps: 10}
  pgd-4: {attack: pgd, eps: 4/255, steps: 10}
  pgd-6: {attack: pgd, eps: 6/255, steps: 10}
  pgd-8: {attack: pgd, eps: 8/255, steps: 10}
  pgd-12: {attack: pgd, eps: 12/255, steps: 10}
  pgd-16: {attack: pgd, eps: 16/255, steps: 10}
  cw-10: {attack: cw, steps: 10, rounds: 1, c: 1, learning_rate: 0.02}
  cw-20: {attack: cw, steps: 20, rounds: 1, c: 1, learning_rate: 0.02}
  cw-50: {attack: cw, steps: 50, rounds: 1, c: 1, learning_rate: 0.02}
  cw-100: {attack: cw, steps: 100, rounds: 1, c: 1, learning_rate: 0.02}
  cw-500: {attack: cw, steps: 500, rounds: 1, c: 1, learning_rate: 0.02}
  cw-3000: {attack: cw, steps: 3000, rounds: 1, c: 1, learning_rate: 0.02}
  cw-10000: {attack: cw, steps: 10000, rounds: 1, c: 1, learning_rate: 0.02}
