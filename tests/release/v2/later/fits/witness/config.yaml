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
  class_path: advjury.lightning_modules.WitnessModule
  init_args:
    classifier:
      checkpoint: modules/classifier.ckpt
    momentum: 0.0
    shift: 0
trainer:
  accelerator: cpu
  max_epochs: 1
