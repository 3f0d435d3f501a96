# A first look at your own classifier and images. It trains no network.
# Its budgets are L∞ ones for photographs, which mean the same at any image size.
# The `large` values apply beyond 128×128 pixels, and keep a ResNet-18 within ten minutes on a CPU.
data: {source: sample}
batch_size: 32
reference_images: 2000

detectors:
  fusion: {members: cheap}
  agree-all:

fitting:
  images: {small: 100, large: 24}
  groups:
    linf-1: {attack: [fgsm, pgd], eps: 1/255, loss: &bold {small: [ace, gini], large: ace}}
    linf-4: {attack: [fgsm, pgd], eps: 4/255, loss: &timid {small: [ace, gini], large: gini}}
    linf-16: {attack: [fgsm, pgd], eps: 16/255, loss: *bold}
    linf-48: {attack: [fgsm, pgd], eps: 48/255, loss: *timid}
    deepfool: &deepfool [{attack: deepfool, candidates: {small: 9, large: 3}}]

suites:
  mead:
    images: {small: 200, large: 30}
    groups:
      linf-2: {attack: [fgsm, pgd], eps: 2/255, loss: &all {small: [ace, kl, fr, gini], large: [ace, gini]}}
      linf-8: {attack: [fgsm, pgd], eps: 8/255, loss: *all}
      linf-32: {attack: [fgsm, pgd], eps: 32/255, loss: *all}
      deepfool: *deepfool
  adaptive:
    images: {small: 50, large: 8}
    groups:
      linf-8: {eps: 8/255, attacks: [pgd, {attack: selective, steps: {small: 30, large: 10}}]}
