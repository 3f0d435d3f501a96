"""Attacked images on disk, so that a new detector is evaluated without attacking again."""

import itertools
import math
import shutil
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from advjury.attacks import Attack, Group
from advjury.attacks.engine.running import Outcome, predict
from advjury.datamodules import old_flaws
from advjury.distributed import ranks
from advjury.errors import DamagedFileError
from advjury.networks import Classifier
from advjury.networks.precision import precision_key
from advjury.support.batches import AttackedBatch, ImageBatch
from advjury.support.output_hash import SUFFIX, probes, sketch
from advjury.support.randomness import seeded
from advjury.support.storage import fingerprint, read_tensors, write_tensors, writing

_HEADER = 512  # bytes of a file beside its tensors, at most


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

    Files are read from all `folders`, and written to the first, by the rank that made them. A full
    cache takes no more: a run reads its attacks in turn, so replacing old ones would lose them all.

    Args:
        limit: The most bytes in the first folder. As many again are then left free on its disk.
    """

    def __init__(
        self, folders: Sequence[Path], classifier: Classifier, limit: float = math.inf
    ) -> None:
        self.folders, self.classifier = folders, classifier
        self._weights, self._sketches = classifier.fingerprint(), dict[str, Any]()
        self._room = _room(folders[0], limit) / ranks.world_size()
        self.overflowed = False
        """Some attacked images were not stored, for lack of room."""

    def attack(self, group: Group, batch: ImageBatch, noise: bool) -> AttackedBatch:
        """Do what `group.attack` does, but run only the arms that are not stored."""
        paths = self._paths(group, batch)
        known = self._read(group, paths, batch.images)
        attacked = group.attack(self.classifier, batch, noise, known)
        fresh = {name: choices[0] for name, choices in paths.items() if name not in known}
        if fresh and not self.overflowed:
            self._write(fresh, attacked, group.quantize)
        return attacked

    def stored(self, group: Group, batch: ImageBatch) -> dict[str, Outcome]:
        """Return the outcomes of those of the group's arms that are stored for this batch."""
        return self._read(group, self._paths(group, batch), batch.images)

    def _paths(self, group: Group, batch: ImageBatch) -> dict[str, list[Path]]:
        """Return a file for each precision that will do, for the arms that are worth storing."""
        # Harmless changes, files and learnt patterns take no longer to make than to read.
        group = replace(group, arms={n: arm for n, arm in group.arms.items() if _is_costly(arm)})
        if not group.arms:
            return {}
        if self.classifier.may_change:
            self._weights = self.classifier.fingerprint()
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
        return {
            name: [Path(self._weights, f"{s}-{fingerprint(arm)}.safetensors") for s in sources]
            for name, arm in arms.items()
        }

    def _read(
        self, group: Group, paths: Mapping[str, Sequence[Path]], x: Tensor
    ) -> dict[str, Outcome]:
        known = {}
        for name, choices in paths.items():
            for path, folder in itertools.product(choices, self.folders):
                with suppress(OSError, DamagedFileError):  # either way it is made again
                    stored, about = read_tensors(file := folder / path)
                    is_old = "last" not in about  # every file of format 3 has that
                    if is_old and old_flaws.in_attacks([group.arms[name]], self.classifier, x):
                        continue
                    if file.with_name(about.get("last", file.name)).exists():
                        images = stored["images"] if "images" in stored else _unpacked(stored, x)
                        known[name] = Outcome(images.to(x.device), stored["stalled"].to(x.device))
                        break
        return known

    def _write(self, paths: Mapping[str, Path], attacked: AttackedBatch, quantized: bool) -> None:
        """Store these arms, so that they count only once the last is there.

        Arms share passes, whose size decides their rounding, so after a kill all must run again.
        """
        columns = [attacked.arms.index(name) for name in paths]
        pack = partial(_packed, clean=attacked.images.cpu(), quantized=quantized)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            contents = list(pool.map(pack, (attacked.variants[:, n].cpu() for n in columns)))
        for content, column in zip(contents, columns, strict=True):
            content["stalled"] = attacked.stalled[:, column]
        self._room -= sum(_HEADER + sum(t.nbytes for t in part.values()) for part in contents)
        self.overflowed = self._room < 0
        about = {"last": list(paths.values())[-1].name}
        for path, content in zip(paths.values(), contents, strict=True):
            if not self.overflowed:
                write_tensors(self.folders[0] / path, content, about)


def _is_costly(arm: Attack) -> bool:
    return arm.passes > 1 or arm.uses_user_code


def _room(folder: Path, limit: float) -> float:
    """Return how many more bytes `folder` may take."""
    if limit == math.inf:
        return limit
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        used = sum(file.stat().st_size for file in folder.glob("*/*.safetensors"))
        return min(limit - used, shutil.disk_usage(folder).free - limit)


def _packed(attacked: Tensor, clean: Tensor, quantized: bool) -> dict[str, Tensor]:
    """Compress the perturbation, whose values mostly repeat, and the bits that adding it misses."""
    attacked, clean = attacked.contiguous(), clean.contiguous()
    parts = (
        {"levels": _levels(attacked) - _levels(clean)}
        if quantized
        else {"change": attacked - clean}
    )
    parts["missed"] = attacked.view(torch.uint8) ^ _near(parts, clean).view(torch.uint8)
    packed = {}
    for name, part in parts.items():
        # Only floats repeat as groups of bytes, and looking for runs alone is faster.
        strategy = zlib.Z_DEFAULT_STRATEGY if name == "change" else zlib.Z_RLE
        packer = zlib.compressobj(1, strategy=strategy)
        content = bytearray(packer.compress(part.numpy().data) + packer.flush())
        packed[name] = torch.frombuffer(content, dtype=torch.uint8)
    return packed


def _unpacked(stored: Mapping[str, Tensor], clean: Tensor) -> Tensor:
    parts = {
        name: torch.frombuffer(bytearray(zlib.decompress(part.numpy().data)), dtype=torch.uint8)
        for name, part in stored.items()
        if name != "stalled"
    }
    near = _near(parts, clean.cpu().flatten())
    return (near.view(torch.uint8) ^ parts["missed"]).view(clean.dtype).view(clean.shape)


def _near(parts: Mapping[str, Tensor], clean: Tensor) -> Tensor:
    """Return the attacked images up to rounding, from a change in floats or in 8-bit levels."""
    if "levels" in parts:
        return (_levels(clean) + parts["levels"]).to(clean.dtype) / 255
    return clean + parts["change"].view(clean.dtype)


def _levels(x: Tensor) -> Tensor:
    """Return uint8 values, whose sums and differences wrap around without loss."""
    return (255 * x).round().byte()
