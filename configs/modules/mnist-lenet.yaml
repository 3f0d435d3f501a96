# A classifier of the DSS paper, which gives no recipe. This is the usual one.
model:
  class_path: advjury.lightning_modules.ClassifierModule
  init_args:
    architecture: lenet
    shift: 2
    lr: 3e-3
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: mnist}
    batch_size: 128
trainer: {max_epochs: 10}
