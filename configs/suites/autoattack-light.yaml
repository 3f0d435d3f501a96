# Every group and arm of `autoattack`, sized for a CPU: 20 steps, three candidate classes for FAB,
# and 500 Square queries.
name: autoattack
protocol: mead
groups:
  l1-5:
    - {attack: apgd, norm: 1, eps: 5, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 5, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 5, queries: 500}
  l1-10:
    - {attack: apgd, norm: 1, eps: 10, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 10, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 10, queries: 500}
  l1-15:
    - {attack: apgd, norm: 1, eps: 15, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 15, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 15, queries: 500}
  l1-20:
    - {attack: apgd, norm: 1, eps: 20, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 20, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 20, queries: 500}
  l1-25:
    - {attack: apgd, norm: 1, eps: 25, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 25, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 25, queries: 500}
  l1-30:
    - {attack: apgd, norm: 1, eps: 30, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 30, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 30, queries: 500}
  l1-40:
    - {attack: apgd, norm: 1, eps: 40, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 40, steps: 20, candidates: 3}
    - {attack: square, norm: 1, eps: 40, queries: 500}
  l2-0.125:
    - {attack: apgd, norm: 2, eps: 0.125, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.125, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 0.125, queries: 500}
  l2-0.25:
    - {attack: apgd, norm: 2, eps: 0.25, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.25, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 0.25, queries: 500}
  l2-0.3125:
    - {attack: apgd, norm: 2, eps: 0.3125, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.3125, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 0.3125, queries: 500}
  l2-0.5:
    - {attack: apgd, norm: 2, eps: 0.5, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.5, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 0.5, queries: 500}
  l2-1:
    - {attack: apgd, norm: 2, eps: 1, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 1, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 1, queries: 500}
  l2-1.5:
    - {attack: apgd, norm: 2, eps: 1.5, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 1.5, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 1.5, queries: 500}
  l2-2:
    - {attack: apgd, norm: 2, eps: 2, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 2, steps: 20, candidates: 3}
    - {attack: square, norm: 2, eps: 2, queries: 500}
  linf-0.03125:
    - {attack: apgd, norm: inf, eps: 0.03125, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.03125, steps: 20, candidates: 3}
    - {attack: square, norm: inf, eps: 0.03125, queries: 500}
  linf-0.0625:
    - {attack: apgd, norm: inf, eps: 0.0625, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.0625, steps: 20, candidates: 3}
    - {attack: square, norm: inf, eps: 0.0625, queries: 500}
  linf-0.125:
    - {attack: apgd, norm: inf, eps: 0.125, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.125, steps: 20, candidates: 3}
    - {attack: square, norm: inf, eps: 0.125, queries: 500}
  linf-0.25:
    - {attack: apgd, norm: inf, eps: 0.25, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.25, steps: 20, candidates: 3}
    - {attack: square, norm: inf, eps: 0.25, queries: 500}
  linf-0.3125:
    - {attack: apgd, norm: inf, eps: 0.3125, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.3125, steps: 20, candidates: 3}
    - {attack: square, norm: inf, eps: 0.3125, queries: 500}
  linf-0.5:
    - {attack: apgd, norm: inf, eps: 0.5, steps: 20, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.5, steps: 20, candidates: 3}
    - {attack: square, norm: inf, eps: 0.5, queries: 500}
