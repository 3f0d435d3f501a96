base: robust.yaml
classifier: {model: mine.Net, init_args: {classes: 3}, checkpoint: net.pt}
detectors:
  nearest: {detector: mine.Nearest}
  residual: {detector: mine.Residual, training: {epochs: 1, batch_size: 30}}
  length: {detector: mine.length, input: features, direction: higher}
  max-all:
guard: {images: 5, detector: max-all}
fitting:
  images: 10
  groups:
    linf: {attack: fgsm, eps: 0.25}
suites: false
