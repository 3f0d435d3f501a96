# `agree-adaptive` reduced: the LeNet and shallow detectors of `mnist`, in two groups.
base: mnist
harmless: false
reuse: mnist*
detectors: [agree]
guard: {detector: agree}

suites:
  - together-0.1: &suite
      images: 100
      groups:
        l2-2: {attack: penalised, norm: 2, eps: 2, loss: &losses [ace, kl, fr, gini]}
        linf-0.25: {attack: penalised, eps: 0.25, loss: *losses}
      penalised: &together {alpha: 0.1, authors_weights: true}
  - together-1: {<<: *suite, penalised: {<<: *together, alpha: 1}}
  - together-5: {<<: *suite, penalised: {<<: *together, alpha: 5}}
  - together-10: {<<: *suite, penalised: {<<: *together, alpha: 10}}
  - singly-0.1:
      <<: *suite
      penalised: &singly {<<: *together, against: [shallow-ace, shallow-kl, shallow-fr, shallow-gini]}
  - singly-1: {<<: *suite, penalised: {<<: *singly, alpha: 1}}
  - singly-5: {<<: *suite, penalised: {<<: *singly, alpha: 5}}
  - singly-10: {<<: *suite, penalised: {<<: *singly, alpha: 10}}

study:
  title: AGREE under its paper's adaptive attack, reduced to MNIST (Tables 11 and 12)
  differences: >-
    LeNet on MNIST, where the paper has ResNet-18 on CIFAR-10. PGD alone, with 10 steps of ε/4.
    Attacked singly, each detector meets every loss.
  published: agree-adaptive
