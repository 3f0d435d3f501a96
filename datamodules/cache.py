"""Attacked images on disk, so that a new detector is evaluated without attacking again."""

import itertools
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advjury.attacks import Attack, Group
from advjury.attacks.engine.running import Outcome, predict
from advjury.errors import DamagedFileError
from advjury.networks import Classifier
from advjury.networks.precision import precision_key
from advjury.support.batches import AttackedBatch, ImageBatch
from advjury.support.output_hash import SUFFIX, probes, sketch
from advjury.support.randomness import seeded
from advjury.support.storage import fingerprint, read_tensors, write_tensors


def behaviours(classifier: Classifier, shape: Sequence[int]) -> dict[str, list[int]]:
    """Return what a key takes from a user's own model, beside its weights and code."""
    return {} if classifier.known_code else {f"classifier{SUFFIX}": classifier.behaviour(shape)}


def arm_behaviours(group: Group, classifier: Classifier, shape: Sequence[int]) -> dict[str, Any]:
    """Return what a key takes from users' attacks. They attack a small smooth network, since they would
    magnify a real one's rounding."""
    sources = {name: arm.surrogate for name, arm in group.arms.items()}
    sources = {
        name: model for name, model in sources.items() if model is not None and not model.known_code
    }
    found = {
        f"{name}'s surrogate{SUFFIX}": model.behaviour(shape) for name, model in sources.items()
    }
    if not (users := {name: arm for name, arm in group.arms.items() if arm.uses_user_code}):
        return found
    x = probes(shape, device := classifier.normalize.mean.device)
    with seeded(0, torch.device("cpu")), torch.inference_mode(False), torch.device("cpu"):
        sizes = x[0].numel(), predict(classifier, x).shape[1]
        layers = nn.Flatten(), nn.Linear(sizes[0], 16), nn.Tanh(), nn.Linear(16, sizes[1])
    target = Classifier(nn.Sequential(*layers), 0.5, 0.25, precision="float32").to(device)
    y = predict(target, x).argmax(1)

    def moved(arm: Attack) -> list[Tensor]:
        return [arm.run(target, x, y).images - x]

    return found | {
        f"{n}{SUFFIX}": sketch(partial(moved, arm), device, 1e-2) for n, arm in users.items()
    }


class AttackCache:
    """One file for each attack and batch, named by a hash of classifier, precision, images and attack.

    Files are read from all `folders`, and written to the first, by the rank that made them.
    """

    def __init__(self, folders: Sequence[Path], classifier: Classifier) -> None:
        self.folders, self.classifier = folders, classifier
        self._weights, self._sketches = classifier.fingerprint(), dict[str, Any]()

    def attack(self, group: Group, batch: ImageBatch, noise: bool) -> AttackedBatch:
        """Do what `group.attack` does, but run only the arms that are not stored."""
        shared = group.describe()
        shape, arms = batch.images.shape[1:], shared.pop("arms")
        shared |= behaviours(self.classifier, shape)
        if (key := fingerprint(arms)) not in self._sketches:
            self._sketches[key] = arm_behaviours(group, self.classifier, shape)
        for name, numbers in self._sketches[key].items():
            arm = name.removesuffix(SUFFIX)
            arms[arm.removesuffix("'s surrogate")]["behaviour" if arm in arms else arm] = numbers
        content = self._weights, batch.images, batch.labels, batch.ids
        sources = [
            fingerprint(*content, shared | precision_key(precision))
            for precision in self.classifier.precisions(shape)
        ]

        def path(source: str, name: str) -> Path:
            return Path(self._weights, f"{source}-{fingerprint(arms[name])}.safetensors")

        known = {}
        for name, source, folder in itertools.product(arms, sources, self.folders):
            if name in known:
                continue
            with suppress(FileNotFoundError, DamagedFileError):  # either way it is made again
                stored, _ = read_tensors(folder / path(source, name))
                device = batch.images.device
                images = stored["images"] if "images" in stored else _unpacked(stored, batch.images)
                known[name] = Outcome(images.to(device), stored["stalled"].to(device))

        attacked = group.attack(self.classifier, batch, noise, known)
        for arm, name in enumerate(arms):
            if name not in known:
                fresh = _packed(attacked.variants[:, arm], batch.images)
                fresh["stalled"] = attacked.stalled[:, arm]
                write_tensors(self.folders[0] / path(sources[0], name), fresh, {})
        return attacked


def _packed(attacked: Tensor, clean: Tensor) -> dict[str, Tensor]:
    """Compress the perturbation, whose values mostly repeat, and the bits that adding it misses."""
    attacked, clean = attacked.cpu().contiguous(), clean.cpu().contiguous()
    change = attacked - clean
    missed = attacked.view(torch.uint8) ^ (clean + change).view(torch.uint8)
    parts = {"change": change, "missed": missed}
    packed = {name: bytearray(zlib.compress(part.numpy().data, 1)) for name, part in parts.items()}
    return {name: torch.frombuffer(part, dtype=torch.uint8) for name, part in packed.items()}


def _unpacked(stored: dict[str, Tensor], clean: Tensor) -> Tensor:
    contents = (
        bytearray(zlib.decompress(stored[name].numpy().data)) for name in ("change", "missed")
    )
    change, missed = (torch.frombuffer(content, dtype=torch.uint8) for content in contents)
    near = clean.cpu().flatten() + change.view(clean.dtype)
    return (near.view(torch.uint8) ^ missed).view(clean.dtype).view(clean.shape)
