"""The inpainter is a U-Net of partial convolutions (Liu et al., 2018), for holes in small images."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advjury.errors import require
from advjury.support.limits import check_limit


class PartialConv2d(nn.Conv2d):
    """This layer computes Wᵀ(X ⊙ M) · K / ΣM + b where ΣM > 0, else 0 (Liu et al., equation 1).

    K counts a window's entries over all input channels. Padding counts as missing.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2)

    def forward(self, x: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the output and its mask [N, 1, H', W'].

        Args:
            x: [N, inputs, H, W], already zero in its holes.
            known: [N, 1, H, W], how many channels are known at each place.
        """
        assert self.bias is not None and not isinstance(self.padding, str)
        count = F.avg_pool2d(known, self.kernel_size, self.stride, self.padding, divisor_override=1)
        mask = (count > 0).to(x.dtype)
        scale = mask * self.weight[0].numel() / count.clamp(min=1)
        summed = F.conv2d(x, self.weight, None, self.stride, self.padding)
        summed = summed.contiguous(memory_format=torch.channels_last)  # far faster on a CPU
        return (summed * scale).addcmul_(mask, self.bias[:, None, None]), mask


class Inpainter(nn.Module):
    """The inpainter is g(M ⊙ x, M) of DSS's equation 7.

    Unlike Liu et al.'s network it has no batch norm, and its first level keeps the full
    resolution, because DSS's holes are single pixels.

    Args:
        channels: How many channels the images have.
        width: How many channels the first level has; each further level doubles them.
        levels: How many resolutions the U-Net has.
    """

    def __init__(self, channels: int, width: int = 16, levels: int = 3) -> None:
        super().__init__()
        check_limit(
            "The inpainter's width × 2^(levels − 1)", width * 2 ** min(levels - 1, 64), 2048
        )
        require(min(width, levels) >= 1, "The inpainter's width and levels must be at least 1.")
        self.channels, self.width, self.levels = channels, width, levels
        widths = [width * 2**level for level in range(levels)]
        steps = list(itertools.pairwise(widths))
        self.stem = PartialConv2d(channels, width)
        self.down = nn.ModuleList(PartialConv2d(fine, coarse, stride=2) for fine, coarse in steps)
        self.up = nn.ModuleList(PartialConv2d(coarse + fine, fine) for fine, coarse in steps[::-1])
        self.out = PartialConv2d(width + channels, channels)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the generated image [N, C, H, W], not clipped.

        Args:
            x: [N, C, H, W]. Its values under holes are ignored.
            mask: [N, C or 1, H, W]; 1 is known and 0 is a hole.
        """
        mask = mask.to(x.dtype).expand_as(x)
        image = (x * mask).contiguous(memory_format=torch.channels_last)
        image_known = mask.sum(1, keepdim=True)
        y, valid = self.stem(image, image_known)
        y = F.relu(y)
        skips = []
        for layer in self.down:
            skips.append((y, valid * y.shape[1]))
            y, valid = layer(*skips[-1])
            y = F.relu(y)
        for layer, (skip, skip_known) in zip(self.up, reversed(skips), strict=True):
            known = F.interpolate(valid, skip.shape[2:]) * y.shape[1] + skip_known
            y, valid = layer(torch.cat([F.interpolate(y, skip.shape[2:]), skip], 1), known)
            y = F.leaky_relu(y, 0.2)
        generated, _ = self.out(torch.cat([y, image], 1), valid * y.shape[1] + image_known)
        return generated.contiguous()
