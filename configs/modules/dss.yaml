# The detector `dss`. Run `fit --config classifier` and `fit --config inpainter` first.
model:
  class_path: advjury.lightning_modules.DSSModule
  init_args: {inpainter: runs/inpainter/fit/last.ckpt, loops: 5, ratio: 0.03}
data:
  class_path: advjury.datamodules.AttackedDataModule
  init_args:
    images: {source: sample}
    classifier: {checkpoint: runs/classifier/fit/last.ckpt}
    train_split: fit
    attacks:
      protocol: dss
      groups:
        pgd: {attack: pgd, eps: 0.3}
trainer: {max_epochs: 1}
