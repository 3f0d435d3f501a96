# He et al. (2016): 64,000 steps. The same recipe serves resnet32, resnet44 and resnet56.
model:
  class_path: advjury.lightning_modules.ClassifierModule
  init_args:
    architecture: resnet20
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
    shift: 4
    flip: true
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    weight_decay: 1e-4
    schedule: steps
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: cifar10}
    batch_size: 128
trainer: {max_epochs: 164}
