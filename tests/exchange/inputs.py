"""A small stored guard, its images, and ways to save them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

RELEASE = Path(__file__).parents[1] / "release"
GUARD = RELEASE / "v3/finished/guard"
with np.load(RELEASE / "v1/bands.npz") as _bands:
    PIXELS, LABELS = _bands["images"][:30], _bands["labels"][:30]
X, Y = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS).long()


def write_files(root, images=X, names=None, size=None):
    """Save images [N, C, H, W], by default as `LABEL/ROW.png`."""
    names = names or [f"{LABELS[row]}/{row}.png" for row in range(len(images))]
    for image, name in zip(images, names, strict=False):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy())
        picture.resize(size or picture.size).save(root / name, quality=95)
    return root


def read_png(path):
    with Image.open(path) as picture:
        assert picture.format == "PNG"
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
