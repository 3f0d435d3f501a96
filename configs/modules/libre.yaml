# The network of the detector `libre`. Run `fit --config classifier` first. This datamodule holds
# the classifier; LiBRe ignores its attack.
model:
  class_path: advjury.lightning_modules.LiBReModule
  init_args: {eps: 0.3}
data:
  class_path: advjury.datamodules.AttackedDataModule
  init_args:
    images: {source: sample}
    classifier: {checkpoint: runs/classifier/fit/last.ckpt}
    batch_size: 64
    attacks:
      groups:
        linf: {attack: fgsm, eps: 0.3}
trainer: {max_epochs: 6}
