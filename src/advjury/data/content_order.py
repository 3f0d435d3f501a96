"""An order of images that does not depend on how they are stored."""

import hashlib

import torch
from torch import Tensor

from advjury.data.arrays import ArrayStore
from advjury.data.stores import Store
from advjury.support.image_files import Preprocessing

_CHUNK = 1024  # images at a time


def in_content_order(store: Store, preprocessing: Preprocessing) -> Store:
    """Return the store's images in memory, sorted by the SHA-256 of their pixels.

    torchvision's files, class folders and arrays list one data set in different orders. After this
    they are the same store, so a seed gives the same splits and the same attacks with each.
    """
    rows = torch.arange(store.count, device="cpu")
    pixels = torch.cat([store.pixels(chunk, preprocessing) for chunk in rows.split(_CHUNK)])
    # Image files are read as floats, and torchvision's arrays as bytes.
    if pixels.is_floating_point() and all(map(_has_8_bits, pixels.split(_CHUNK))):
        pixels = pixels.mul_(255).round_().byte()
    labels = None if store.known_labels is None else store.labels(rows)
    digests = [hashlib.sha256(image.tobytes()).digest() for image in pixels.numpy()]
    # A few images appear twice in CIFAR-100, under different labels.
    ties = [0] * store.count if labels is None else labels.tolist()
    order = sorted(range(store.count), key=lambda row: (digests[row], ties[row]))
    return ArrayStore(pixels[order], None if labels is None else labels[order])


def _has_8_bits(x: Tensor) -> bool:
    return torch.equal((x * 255).round() / 255, x)
