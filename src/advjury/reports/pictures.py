"""This module turns image tensors into pictures to look at."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

_LARGEST = 80


def to_bytes(images: Tensor) -> Tensor:
    """Return images in [0, 1] as uint8, on the CPU."""
    return (images.detach().float().clamp(0, 1) * 255).round().to("cpu", torch.uint8)


def image_grid(rows: Tensor) -> Image.Image:
    """Tile images [rows, columns, C, H, W], uint8 or in [0, 1], and enlarge small ones.

    Anything but three channels is shown as the first channel, in grey.
    """
    pixels = rows.cpu() if rows.dtype == torch.uint8 else to_bytes(rows)
    zoom = max(1, 64 // max(pixels.shape[3:]))
    return _tiled(pixels.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4))


def contact_sheet(rows: Tensor) -> Image.Image:
    """Tile uint8 images [rows, columns, C, H, W], and reduce large ones to keep the file small."""
    step = -(-max(rows.shape[3:]) // _LARGEST)
    return _tiled(rows[..., ::step, ::step])  # averaging would hide the perturbations


def _tiled(pixels: Tensor) -> Image.Image:
    if pixels.shape[2] != 3:
        pixels = pixels[:, :, :1].expand(-1, -1, 3, -1, -1)
    tiles = F.pad(pixels, (1, 1, 1, 1), value=255).permute(0, 3, 1, 4, 2)
    return Image.fromarray(tiles.flatten(2, 3).flatten(0, 1).numpy())
