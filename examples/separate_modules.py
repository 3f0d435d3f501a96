"""Four modules, each with a Trainer of its own, and then a run that joins their checkpoints."""

from lightning.pytorch import Trainer

import advjury
from advjury.datamodules import ImageDataModule
from advjury.lightning_modules import ClassifierModule, DSSModule, InpainterModule, ShallowModule

DATA = {"source": "sample", "held_out": 500, "fit": 200, "calibration": 100, "reference": 0}
ATTACKS = {"groups": {"linf": {"attack": "fgsm", "eps": 0.25, "loss": ["ace", "kl", "fr", "gini"]}}}


def fit(module, name, **selection):
    trainer = Trainer(max_epochs=1, devices=1, num_sanity_val_steps=0)
    trainer.fit(module, ImageDataModule(DATA, batch_size=32, **selection))
    trainer.save_checkpoint(f"{name}.ckpt")
    return module


if __name__ == "__main__":
    classifier = fit(ClassifierModule(lr=4e-3), "classifier").frozen()
    attacked = {"classifier": classifier, "attacks": ATTACKS}
    fit(ShallowModule(32, "adam", **attacked), "shallow", train_images=1000)
    inpainter = fit(InpainterModule(width=4, levels=2), "inpainter", train_images=1000)
    fit(DSSModule(inpainter, loops=2, **attacked), "dss", train_split="fit", train_images=100)

    advjury.run(
        {
            "data": DATA,
            "classifier": {"checkpoint": "classifier.ckpt"},
            "shallow": {"checkpoint": "shallow.ckpt"},
            "inpainter": {"checkpoint": "dss.ckpt"},  # or inpainter.ckpt, which it holds
            "detectors": {"agree": {}, "dss": {"loops": 2}},
            "fitting": {"groups": {"linf": {"attack": "pgd", "eps": 0.25, "steps": 5}}},
            "guard": {"detector": "dss", "images": 50},
            "suites": {"mead": {"groups": {"linf": {"attack": "pgd", "eps": 0.25}}}},
        },
        out="runs/joined",
    )
    print(f"The guard decides by {advjury.Guard.load('runs/joined').detector}")
