# AGREE's ResNet-18 for CIFAR-10 (section 4.1). The paper names no schedule, batch size or
# augmentation, so those are the usual ones.
model:
  class_path: advjury.lightning_modules.ClassifierModule
  init_args:
    architecture: resnet18
    shift: 4
    flip: true
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    weight_decay: 1e-5
    schedule: cosine
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: cifar10}
    batch_size: 128
trainer: {max_epochs: 100}
