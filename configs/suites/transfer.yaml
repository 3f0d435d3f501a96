# An attacker without the weights, who attacks a model of their own. Name that as `surrogate`.
surrogate: {}
groups:
  linf-4: {eps: 4/255, attacks: &attacks [mi-fgsm, di-fgsm, ti-fgsm]}
  linf-8: {eps: 8/255, attacks: *attacks}
  linf-16: {eps: 16/255, attacks: *attacks}
