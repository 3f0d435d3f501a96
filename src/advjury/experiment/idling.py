"""Letting a rank rest when a test has no batch left for it."""

from lightning.pytorch import Callback, LightningModule, Trainer

from advjury.callbacks.checkpointing import stop_if_signalled
from advjury.datamodules.batches import EvaluationBatches


class Idling(Callback):
    """A spare rank skips the last step of `EvaluationBatches`, instead of repeating another's.

    It is for a Trainer with `Stopping`, and a module whose `test_step` calls no collective.
    """

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _batches(trainer).repeats = False

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _batches(trainer).spare:
            stop_if_signalled()  # as the other ranks do before their last batch


def _batches(trainer: Trainer) -> EvaluationBatches:
    assert isinstance(trainer.test_dataloaders, EvaluationBatches)
    return trainer.test_dataloaders
