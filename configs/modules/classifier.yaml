# LeNet on the built-in sample. The other files here go on from its checkpoint.
model:
  class_path: advjury.lightning_modules.ClassifierModule
  init_args: {shift: 2, lr: 3e-3}
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: sample}
    batch_size: 64
trainer: {max_epochs: 20}
