# The guard and the detectors of `cifar10-cpu` under lighter `adaptive` suites. Run that first, to
# reuse its work.
base: cifar10-cpu
reuse: cifar10-cpu

suites:
  - guard:
      images: 300
      detectors: [veto]
      binarization: 16
      groups:
        linf-1: {eps: 1/255, attacks: &joint [pgd, joint]}
        linf-2: {eps: 2/255, attacks: *joint}
        linf-4: {eps: 4/255, attacks: *joint}
        linf-8: {eps: 8/255, attacks: *joint}
  # The checks that take more attacks, on fewer images.
  - checks:
      images: 50
      detectors: [veto]
      groups:
        linf-2:
          eps: 2/255
          attacks: [{attack: joint, steps: [40, 150]}, selective, {attack: adaptive-square, queries: 300}]
        linf-128: {eps: 128/255, attacks: [{attack: joint, step_size: 4/255}]}
  # A step through DSS costs twenty through the classifier, so the cheap detectors get more of them.
  - adaptive:
      images: 100
      detectors: [agree, dss, nss, fs, mahalanobis, fusion]
      groups:
        linf-8:
          eps: 8/255
          attacks:
            - &plain {attack: [fgsm, pgd], loss: [ace, gini]}
            - &long {attack: pgd, steps: 40, name: long-pgd}
            - {attack: penalised, alpha: &alphas [0.1, 1, 5, 10]}
            - {attack: penalised, alpha: *alphas, loss: [kl, fr, gini], against: agree}
            - {attack: selective, steps: [10, 40]}
            - {attack: [orthogonal, matching], steps: 15}
            - {attack: adaptive-square, queries: 50, against: [dss, fs, fusion]}
            - {attack: adaptive-square, queries: 300, against: &cheap [agree, nss, mahalanobis]}
        linf-4:
          eps: 4/255
          attacks: &attacks
            - *plain
            - *long
            - {attack: selective, steps: 30}
            - {attack: orthogonal, steps: 60, against: *cheap}
        linf-2: {eps: 2/255, attacks: *attacks}
        linf-1: {eps: 1/255, attacks: *attacks}
        linf-128:
          eps: 128/255
          attacks: [pgd, {attack: selective, steps: 40, step_size: 4/255}]
