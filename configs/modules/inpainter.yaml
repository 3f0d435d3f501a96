# The inpainter of the detector `dss`, on the built-in sample.
model:
  class_path: advjury.lightning_modules.InpainterModule
  init_args: {width: 8}
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: sample}
    batch_size: 32
trainer: {max_epochs: 4}
