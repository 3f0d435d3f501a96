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
  class_path: advjury.lightning_modules.ClassifierModule
  init_args:
    attack:
      attack: fgsm
      eps: 0.02
    lr: 0.1
    momentum: 0.0
    optimizer: sgd
trainer:
  accelerator: cpu
  max_epochs: 12
