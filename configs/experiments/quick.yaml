# A guard for your own classifier and images. It trains no network.
# Its budgets suit photographs. The `large` values apply beyond 128×128 pixels, and keep a ResNet-18
# within about a quarter of an hour on a CPU.
data: {source: sample}
batch_size: 32
reference_images: 2000

opinion: {photos_only: true}
detectors:
  fs: {squeezers: {small: [depth, median], large: [zoom]}}
  fusion: {members: cheap, epochs: {small: 50, large: 20}}
  opinion:
  veto:
    members: {small: [fusion, opinion], large: [fusion, opinion, mottle]}
    together: [fusion, opinion]
  agree-all:

# Five families, so that the choice of a detector can leave each one out.
fitting:
  images: {small: 100, large: 24}
  keep_misclassified: false
  groups:
    linf-1: {attack: [fgsm, pgd], eps: 1/255, loss: &bold {small: [ace, gini], large: ace}}
    linf-4: {attack: [fgsm, pgd], eps: 4/255, loss: &timid {small: [ace, gini], large: gini}}
    linf-16: {attack: [fgsm, pgd], eps: 16/255, loss: *bold}
    linf-48: {attack: {small: [fgsm, pgd], large: fgsm}, eps: 48/255, loss: *timid}
    l2: {attack: pgd, norm: 2, eps: 2, steps: 5, step_size: 0.8}
    sparse: {attack: bim, norm: 1, eps: {small: 20, large: 300}, sparsity: 0.01, steps: 5}
    square: {attack: square, eps: 24/255, queries: {small: 100, large: 10}}
    deepfool: &deepfool [{attack: deepfool, candidates: {small: 9, large: 3}}]

suites:
  mead:
    images: {small: 200, large: 30}
    keep_misclassified: false
    quantize: true
    groups:
      linf-2: {attack: [fgsm, pgd], eps: 2/255, loss: &all {small: [ace, kl, fr, gini], large: [ace, gini]}}
      linf-8: {attack: [fgsm, pgd], eps: 8/255, loss: *all}
      linf-32: {attack: [fgsm, pgd], eps: 32/255, loss: {small: [ace, kl, fr, gini], large: ace}}
      deepfool: *deepfool
  adaptive:
    images: {small: 50, large: 8}
    guard_only: true
    groups:
      linf-8:
        eps: 8/255
        attacks: [pgd, {attack: selective, steps: {small: 30, large: 10}, further_steps: 100}]
