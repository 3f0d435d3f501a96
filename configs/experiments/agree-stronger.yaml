# AGREE's Table 8, in full: shallow detectors that also learnt from adaptive attacks. For GPUs.
base: agree-cifar10
reuse: agree-*
shallow: {harden: {alpha: 0.1, authors_weights: true, step_size: 0.01}}
detectors: [agree]

suites:
  - together-0.1: {base: mead-adaptive, only: [linf-0.25], penalised: {alpha: 0.1, authors_weights: true}}

study:
  title: AGREE's stronger shallow detectors (Table 8)
  differences: >-
    The paper gives no recipe. Here each detector goes on learning, from its ordinary attack and from
    the adaptive one against its earlier self. Nor does it name this table's α; 0.1 is the worst of Table 12.
  published:  # [AUROC, FPR95]
    together-0.1:
      AGREE, Table 8, CIFAR-10, ResNet-18:
        agree: {linf-0.25: [54.6, 73.0]}
        shallow-ace: {linf-0.25: [35.7, 96.5]}
        shallow-kl: {linf-0.25: [30.6, 97.0]}
        shallow-fr: {linf-0.25: [26.3, 97.4]}
        shallow-gini: {linf-0.25: [36.2, 99.6]}
