"""What stored guards catch of the suite `threats`, on images that their runs never saw.

    python benchmarks/threats.py GUARD... --images PHOTOS --out work
    python benchmarks/threats.py GUARD... --images test.npz --judged 100 --out work

The last `--judged` images are attacked, and the universal attacks learn on those before them. A folder's
files are shuffled first. Success means that the 8-bit image changes the classifier's prediction.
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advjury import Classifier, Guard
from advjury.attacks import Group, load_suite
from advjury.attacks.engine.running import predict
from advjury.support.batches import ImageBatch
from advjury.support.image_files import find_images
from advjury.support.storage import fingerprint, read_tensors, write_tensors


def last_images(path: Path, guard: Guard, count: int) -> Tensor:
    """Return the last images [N, C, H, W] of a folder, or of an `.npz` file's uint8 `images`."""
    if path.is_file():
        with np.load(path) as arrays:
            return torch.from_numpy(arrays["images"][-count:]).permute(0, 3, 1, 2) / 255
    files = find_images([path], [])
    random.Random(0).shuffle(files)
    return torch.stack([guard.preprocessing.read(file) for file in files[-count:]])


def successes(
    group: Group, classifier: Classifier, examples: Tensor, x: Tensor, out: Path
) -> Tensor:
    """Return the group's versions of `x` that change the label. They are kept for the next guard."""

    def labelled(images: Tensor) -> ImageBatch:
        return ImageBatch(torch.arange(len(images)), predict(classifier, images).argmax(1), images)

    key = fingerprint(classifier.fingerprint(), group.describe(), examples, x)
    if not (path := out / f"{group.name}-{key}.safetensors").exists():
        if group.unfitted:
            group = group.with_patterns(group.learn_patterns(classifier, labelled(examples)))
        attacked = group.attack(classifier, labelled(x))
        pixels = (255 * attacked.variants[attacked.fooled]).round().byte()
        write_tensors(path, {"pixels": pixels}, {})
    return read_tensors(path)[0]["pixels"] / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("guards", type=Path, nargs="+")
    parser.add_argument("--images", type=Path, required=True, help="a folder or an .npz file")
    parser.add_argument("--out", type=Path, required=True, help="where attacked images are kept")
    parser.add_argument("--judged", type=int, default=30, help="images that are attacked")
    parser.add_argument("--examples", type=int, default=500, help="the most that are learnt on")
    parser.add_argument("--steps", type=int, help="the most steps of any attack")
    parser.add_argument("--batch-size", type=int, default=32, help="of a universal attack's steps")
    parser.add_argument("--model", help="the import path of your own model's class")
    options = parser.parse_args()

    groups = []
    for group in load_suite("threats").groups:
        ((name, arm),) = group.arms.items()
        changes = {"steps": min(arm.steps, options.steps or arm.steps)}
        if group.unfitted:
            changes |= {"examples": options.examples, "batch_size": options.batch_size}
        groups.append(replace(group, arms={name: replace(arm, **changes)}))

    for path in options.guards:
        guard = Guard.load(path, model=options.model)
        images = last_images(options.images, guard, options.examples + options.judged).contiguous()
        examples, x = images[: -options.judged], images[-options.judged :]
        print(f"{path}: {guard.detector}, set to {guard.false_alarm_rate:.0%} false alarms")
        print(f"Clean: {int(guard(x).rejected.sum())} of {len(x)} rejected")
        print(f"Universal attacks learn on {len(examples)} other images")
        for group in groups:
            found = successes(group, guard.classifier, examples, x, options.out)
            caught = int(guard(found).rejected.sum()) if len(found) else 0
            counts = f"fooled {len(found):3} of {len(x)}, caught {caught:3}"
            print(f"{group.name:16}{counts}  ({group.budget})", flush=True)


if __name__ == "__main__":
    main()
