# AGREE's Table 9: APGD-CE, APGD-DLR, FAB and Square as simultaneous arms, in 20 groups.
# The paper gives no settings, so steps and queries are AutoAttack's.
name: autoattack
protocol: mead
groups:
  l1-5:
    - {attack: apgd, norm: 1, eps: 5, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 5, steps: 100}
    - {attack: square, norm: 1, eps: 5, queries: 5000}
  l1-10:
    - {attack: apgd, norm: 1, eps: 10, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 10, steps: 100}
    - {attack: square, norm: 1, eps: 10, queries: 5000}
  l1-15:
    - {attack: apgd, norm: 1, eps: 15, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 15, steps: 100}
    - {attack: square, norm: 1, eps: 15, queries: 5000}
  l1-20:
    - {attack: apgd, norm: 1, eps: 20, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 20, steps: 100}
    - {attack: square, norm: 1, eps: 20, queries: 5000}
  l1-25:
    - {attack: apgd, norm: 1, eps: 25, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 25, steps: 100}
    - {attack: square, norm: 1, eps: 25, queries: 5000}
  l1-30:
    - {attack: apgd, norm: 1, eps: 30, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 30, steps: 100}
    - {attack: square, norm: 1, eps: 30, queries: 5000}
  l1-40:
    - {attack: apgd, norm: 1, eps: 40, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 1, eps: 40, steps: 100}
    - {attack: square, norm: 1, eps: 40, queries: 5000}
  l2-0.125:
    - {attack: apgd, norm: 2, eps: 0.125, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.125, steps: 100}
    - {attack: square, norm: 2, eps: 0.125, queries: 5000}
  l2-0.25:
    - {attack: apgd, norm: 2, eps: 0.25, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.25, steps: 100}
    - {attack: square, norm: 2, eps: 0.25, queries: 5000}
  l2-0.3125:
    - {attack: apgd, norm: 2, eps: 0.3125, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.3125, steps: 100}
    - {attack: square, norm: 2, eps: 0.3125, queries: 5000}
  l2-0.5:
    - {attack: apgd, norm: 2, eps: 0.5, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 0.5, steps: 100}
    - {attack: square, norm: 2, eps: 0.5, queries: 5000}
  l2-1:
    - {attack: apgd, norm: 2, eps: 1, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 1, steps: 100}
    - {attack: square, norm: 2, eps: 1, queries: 5000}
  l2-1.5:
    - {attack: apgd, norm: 2, eps: 1.5, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 1.5, steps: 100}
    - {attack: square, norm: 2, eps: 1.5, queries: 5000}
  l2-2:
    - {attack: apgd, norm: 2, eps: 2, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: 2, eps: 2, steps: 100}
    - {attack: square, norm: 2, eps: 2, queries: 5000}
  linf-0.03125:
    - {attack: apgd, norm: inf, eps: 0.03125, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.03125, steps: 100}
    - {attack: square, norm: inf, eps: 0.03125, queries: 5000}
  linf-0.0625:
    - {attack: apgd, norm: inf, eps: 0.0625, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.0625, steps: 100}
    - {attack: square, norm: inf, eps: 0.0625, queries: 5000}
  linf-0.125:
    - {attack: apgd, norm: inf, eps: 0.125, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.125, steps: 100}
    - {attack: square, norm: inf, eps: 0.125, queries: 5000}
  linf-0.25:
    - {attack: apgd, norm: inf, eps: 0.25, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.25, steps: 100}
    - {attack: square, norm: inf, eps: 0.25, queries: 5000}
  linf-0.3125:
    - {attack: apgd, norm: inf, eps: 0.3125, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.3125, steps: 100}
    - {attack: square, norm: inf, eps: 0.3125, queries: 5000}
  linf-0.5:
    - {attack: apgd, norm: inf, eps: 0.5, steps: 100, loss: [ce, dlr]}
    - {attack: fab, norm: inf, eps: 0.5, steps: 100}
    - {attack: square, norm: inf, eps: 0.5, queries: 5000}
