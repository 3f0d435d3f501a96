"""Attacked images on disk, so that a new detector is evaluated without attacking again."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from advjury.attacks import Group
from advjury.attacks.base import Outcome
from advjury.errors import DamagedFileError
from advjury.networks import Classifier
from advjury.support.records import AttackedBatch, ImageBatch
from advjury.support.storage import fingerprint, read_tensors, write_tensors


def precision_key(classifier: Classifier, shape: Sequence[int]) -> dict[str, str]:
    """The precision of searches on images of `shape` (C, H, W). Float32 is no part of a key."""
    searcher = classifier.searcher(classifier.normalize.mean.new_zeros(1, *shape))
    return {"precision": searcher.precision} if searcher.rough else {}


class AttackCache:
    """One file for each attack and batch, named by a hash of classifier, precision, images and attack.

    Files are read from all `folders`, and written to the first, by the rank that made them.
    """

    def __init__(self, folders: Sequence[Path], classifier: Classifier) -> None:
        self.folders, self.classifier = folders, classifier
        self._weights = classifier.fingerprint()

    def attack(self, group: Group, batch: ImageBatch, noise: bool) -> AttackedBatch:
        """`group.attack`, with only the missing arms run."""
        shared = group.describe()
        shared |= precision_key(self.classifier, batch.images.shape[1:])
        arms = shared.pop("arms")
        source = fingerprint(self._weights, batch.images, batch.labels, batch.ids, shared)
        paths = {
            name: Path(self._weights, f"{source}-{fingerprint(arm)}.safetensors")
            for name, arm in arms.items()
        }
        known = {}
        for (name, path), folder in itertools.product(paths.items(), self.folders):
            if name in known:
                continue
            with suppress(FileNotFoundError, DamagedFileError):  # either way it is made again
                stored, _ = read_tensors(folder / path)
                device = batch.images.device
                known[name] = Outcome(stored["images"].to(device), stored["stalled"].to(device))

        attacked = group.attack(self.classifier, batch, noise, known)
        for arm, (name, path) in enumerate(paths.items()):
            if name not in known:
                fresh = {"images": attacked.variants[:, arm], "stalled": attacked.stalled[:, arm]}
                write_tensors(self.folders[0] / path, fresh, {})
        return attacked
