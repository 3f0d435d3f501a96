data:
  class_path: advjury.datamodules.ImageDataModule
  init_args:
    batch_size: 10
    images:
      calibration: 30
      fit: 50
      held_out: 140
      reference: 30
      source: bands.npz
      test: 6
model:
  class_path: advjury.lightning_modules.InpainterModule
  init_args:
    levels: 2
    width: 2
trainer:
  accelerator: cpu
  max_epochs: 1
