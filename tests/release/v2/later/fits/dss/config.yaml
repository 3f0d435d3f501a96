data:
  class_path: advjury.datamodules.AttackedDataModule
  init_args:
    attacks:
      groups:
        linf:
          attack: fgsm
          eps: 0.25
          loss:
          - ace
          - kl
          - fr
          - gini
    batch_size: 10
    classifier:
      checkpoint: modules/classifier.ckpt
    images:
      calibration: 30
      fit: 50
      held_out: 140
      reference: 30
      source: bands.npz
      test: 6
model:
  class_path: advjury.lightning_modules.DSSModule
  init_args:
    inpainter: modules/inpainter.ckpt
    loops: 2
trainer:
  accelerator: cpu
  max_epochs: 1
