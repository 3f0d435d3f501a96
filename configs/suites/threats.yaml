# Threats beyond a small ball around each image. Areas are shares, so they suit any image size.
quantize: true
groups:
  patch: {attack: patch, area: 0.05, steps: 30}
  universal-patch: {attack: patch, area: 0.05, universal: true}
  universal: {attack: universal, eps: 10/255}
  l0: {attack: l0, pixels: 0.01}
