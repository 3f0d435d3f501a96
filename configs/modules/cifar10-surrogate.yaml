# An attacker's own ResNet-20, briefly trained, for `cifar10-transfer`.
model:
  class_path: advjury.lightning_modules.ClassifierModule
  init_args: {architecture: resnet20, mean: [0.5], std: [0.25], shift: 2, flip: true, lr: 5e-3, schedule: triangle}
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: cifar10, content_order: true, fit: 2400, calibration: 600}
    batch_size: 64
trainer: {max_epochs: 2}
