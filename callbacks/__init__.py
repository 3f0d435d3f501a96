"""Callbacks: AGREE at validation, and checkpoints that survive interruptions."""

from advjury.callbacks.agree import AgreeCallback
from advjury.callbacks.checkpointing import AtomicCheckpointIO, Checkpointing

__all__ = ["AgreeCallback", "AtomicCheckpointIO", "Checkpointing"]
