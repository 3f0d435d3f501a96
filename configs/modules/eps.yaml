# The network of the detector `eps`, on the built-in sample.
model:
  class_path: advjury.lightning_modules.EPSModule
  init_args: {width: 16}
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: sample}
    batch_size: 32
trainer: {max_epochs: 4}
