# DSS's Table 1 on CIFAR-100, small enough for two cores. The run trains its own classifier.
# JTLA compares an image with references of its own class, and there are a hundred classes.
data: {source: cifar100, content_order: true, fit: 200, calibration: 500, reference: 8000}

classifier:
  architecture: resnet9
  mean: [0.507, 0.487, 0.441]
  std: [0.267, 0.256, 0.276]
  epochs: 8
  batch_size: 64
  validations: 4
  optimizer: sgd
  lr: 0.2
  weight_decay: 5e-4
  schedule: triangle
  shift: 2
  flip: true
inpainter: {width: 16, images: 15000, epochs: 4, batch_size: 32, validations: 2}
libre: {images: 6000, epochs: 1, batch_size: 32}

detectors:
  dss:
  fs:
  kdbu:
  lid:
  mahalanobis:
  jtla:
  libre:
  margin:  # not in the paper: the control for attacks that stop at the boundary
  fusion:
  # Table 1's subscripts.
  fs+dss: {kind: fusion, members: [fs, dss], head: logistic}
  kdbu+dss: {kind: fusion, members: [kdbu, dss], head: logistic}
  lid+dss: {kind: fusion, members: [lid, dss], head: logistic}
  mahalanobis+dss: {kind: fusion, members: [mahalanobis, dss], head: logistic}
  jtla+dss: {kind: fusion, members: [jtla, dss], head: logistic}
  libre+dss: {kind: fusion, members: [libre, dss], head: logistic}

# Only the guard is fitted on this: DSS's protocol fits its own heads.
guard: {detector: dss, images: 100}
fitting:
  images: 200
  groups:
    linf: {attack: [fgsm, pgd], eps: 8/255}

# Two processes use two cores better than two threads do.
trainer: {accelerator: cpu, devices: 2, precision: auto}
batch_size: 25

suites:
  dss: {base: dss-light, images: 600}

study:
  title: DSS with a ResNet-9 on CIFAR-100 (Table 1)
  differences: >-
    A ResNet-9, trained for eight epochs, where the paper has VGG19 and ResNet-50. Carlini-Wagner and
    Square take fewer steps. Five-fold cross-validation on 600 test images replaces the paper's one split.
  published: [dss-cifar100-vgg19, dss-cifar100-resnet50]
