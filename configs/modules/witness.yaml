# After `fit --config classifier`: a copy of it, tuned adversarially.
model:
  class_path: advjury.lightning_modules.WitnessModule
  init_args:
    classifier: {checkpoint: runs/classifier/fit/last.ckpt}
    eps: 0.15
data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    images: {source: sample}
    batch_size: 64
trainer: {max_epochs: 10}
