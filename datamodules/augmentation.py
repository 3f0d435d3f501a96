"""Augmentation of whole batches, on their device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def augment(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each image of `x` [N, C, H, W] by up to `shift` pixels over a black border, and mirror
    half of them if `flip`."""
    count, _, height, width = x.shape
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=x.device)
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1), columns)
    images = torch.arange(count, device=x.device)[:, None, None]
    return F.pad(x, [shift] * 4)[images, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)
