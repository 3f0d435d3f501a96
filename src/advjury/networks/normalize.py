"""This module has the normalisation that stands before a classifier's network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from advjury.errors import InputError, require

Statistics = float | Sequence[float] | Tensor | None

_LARGEST = {"mean": 1, "std": 10}  # a larger one is in levels of 255


class Normalize(nn.Module):
    """This layer computes (x − mean) / std, with one value for each channel or one for all."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Statistics, std: Statistics, device: torch.device | None = None
    ) -> None:
        super().__init__()
        self.active = mean is not None or std is not None
        for name, value, default in (("mean", mean, 0.0), ("std", std, 1.0)):
            given = default if value is None else value
            tensor = torch.as_tensor(given, dtype=torch.float32, device="cpu").reshape(-1, 1, 1)
            valid = tensor.isfinite().all() and (name == "mean" or (tensor > 0).all())
            require(valid, f"{name}={value} cannot normalise. Give finite numbers, std above 0.")
            require(
                not _LARGEST[name] < tensor.max() <= 255,
                f"{name}={value} is in levels of 255, but pixels lie in [0, 1]. Divide it by 255.",
            )
            self.register_buffer(name, tensor.to(device, copy=True), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return x.clone()  # a model may work on its input in place
        if not {len(self.mean), len(self.std)} <= {1, x.shape[1]}:
            raise InputError(
                f"mean and std have {len(self.mean)} and {len(self.std)} values, but the images "
                f"have {x.shape[1]} channels. Give one value for each channel."
            )
        return (x - self.mean.to(x.device)) / self.std.to(x.device)
