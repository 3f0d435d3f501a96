# A classifier of the DSS paper, which gives no recipe. This is the usual one.
model:
  class_path: advjury.lightning_modules.ClassifierModule
  init_args:
    architecture: vgg19
    shift: 4
    flip: true
    optimizer: sgd
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    schedule: cosine
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: cifar100}
    batch_size: 128
trainer: {max_epochs: 200}
