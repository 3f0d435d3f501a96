"""Your own LightningModule, whose detectors AgreeCallback aggregates and judges under attack."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn

from advjury.callbacks import AgreeCallback
from advjury.datamodules import ImageDataModule


class Digits(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch):
        pass

    def detector_probabilities(self, x):
        grey = ((x > 0.05) & (x < 0.5)).float().mean((1, 2, 3))
        return {"doubt": 1 - self(x).softmax(1).amax(1), "grey": grey}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


if __name__ == "__main__":
    seed_everything(0)
    attacks = {"groups": {"linf": {"attack": ["fgsm", "pgd"], "eps": 0.2}}}
    trainer = Trainer(max_epochs=2, devices=1, callbacks=AgreeCallback(attacks))
    trainer.fit(Digits(), ImageDataModule({"source": "sample"}))
    print(f"AUROC of AGREE: {trainer.callback_metrics['val/linf/agree/auroc']:.3f}")
