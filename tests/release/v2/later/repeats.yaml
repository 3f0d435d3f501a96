base: robust.yaml
detectors: [margin]
guard: {images: 5}
fitting:
  images: 5
  groups:
    linf: {attack: fgsm, eps: 0.25}
repeat: {seed: [0, 1]}
