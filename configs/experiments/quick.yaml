# A first look at your own classifier and images. It trains no network.
# Its budgets are L∞ ones for photographs, which mean the same at any image size.
data: {source: sample}
batch_size: 32
reference_images: 2000

detectors:
  fusion: {members: cheap}
  agree-all:

fitting:
  images: 100
  groups:
    linf-1: {attack: [fgsm, pgd], eps: 1/255, loss: &losses [ace, gini]}
    linf-4: {attack: [fgsm, pgd], eps: 4/255, loss: *losses}
    linf-16: {attack: [fgsm, pgd], eps: 16/255, loss: *losses}
    linf-48: {attack: [fgsm, pgd], eps: 48/255, loss: *losses}
    deepfool: deepfool

suites:
  mead:
    images: 200
    groups:
      linf-2: {attack: [fgsm, pgd], eps: 2/255, loss: &all [ace, kl, fr, gini]}
      linf-8: {attack: [fgsm, pgd], eps: 8/255, loss: *all}
      linf-32: {attack: [fgsm, pgd], eps: 32/255, loss: *all}
      deepfool: deepfool
  adaptive:
    images: 50
    groups:
      linf-8: {eps: 8/255, attacks: [pgd, {attack: selective, steps: 30}]}
