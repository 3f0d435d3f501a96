# AGREE's four shallow detectors, with the paper's optimiser, batch size and epochs. Run
# `fit --config classifier` first.
model:
  class_path: advjury.lightning_modules.ShallowModule
data:
  class_path: advjury.datamodules.AttackedDataModule
  init_args:
    images: {source: sample}
    classifier: {checkpoint: runs/classifier/fit/last.ckpt}
    batch_size: 500
    remember_logits: true
    train_attacks:
      groups:
        training: {attack: bim, eps: 0.3, steps: 5, step_size: 0.06, loss: [ace, kl, fr, gini]}
    attacks:
      groups:
        linf: {attack: pgd, eps: 0.3, loss: [ace, kl, fr, gini]}
        l2: {attack: pgd, norm: 2, eps: 3, loss: [ace, kl, fr, gini]}
trainer: {max_epochs: 100, check_val_every_n_epoch: 25}
