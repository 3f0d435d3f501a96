"""A pretrained diffusion model, which EPS takes its scores from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from advjury.errors import require
from advjury.networks.agreement import same_outputs
from advjury.networks.denoiser import TIME_LABELS, diffuse, noise_exponent
from advjury.networks.loading import diffusers_files
from advjury.networks.precision import precision_key
from advjury.support.cuda import has_bfloat16_instructions
from advjury.support.randomness import Draws
from advjury.support.storage import fingerprint
from advjury.support.torch_modes import per_row

_PROBED_TIME = 0.01  # the middle of EPS's range


class DiffusionModel(nn.Module):
    """This is a frozen DDPM of `diffusers` that takes EPS's continuous times.

    A time becomes the model's step with the same noise level, which may lie between two whole
    steps. Where the noise is fainter than at its first step, the model gives that step's score.

    Args:
        unet: A `UNet2DModel` that predicts the noise in images in [−1, 1].
        betas: The variances β [steps] that its scheduler adds.
    """

    betas: Tensor

    def __init__(self, unet: nn.Module, betas: Tensor) -> None:
        super().__init__()
        self.unet = unet.eval().requires_grad_(False)
        self.register_buffer("betas", betas.float())
        self.settings = diffusers_files.settings_of(unet)
        self.precision = "float32"

    @classmethod
    def load(cls, name: str) -> Self:
        """Return the model of a Hugging Face repository, or of a folder that `diffusers` saved."""
        with torch.random.fork_rng([]):
            return cls(*diffusers_files.download(name))

    def sizes(self) -> list[Any]:
        """Return the plain values from which `blank` makes a model like this one."""
        return [self.settings, len(self.betas)]

    @classmethod
    def blank(cls, settings: Mapping[str, Any], steps: int) -> Self:
        """Return a model that a `state_dict` is about to be loaded into."""
        return cls(diffusers_files.untrained(settings), torch.zeros(steps, device="cpu"))

    def fingerprint(self) -> str:
        """Return a hash of what decides the predictions, whichever name the model was loaded by."""
        return fingerprint(self.state_dict(), self.settings, precision_key(self.precision))

    def check(self, shape: Sequence[int]) -> None:
        """Refuse images of another `shape` (C, H, W) than the model was trained on."""
        size = self.settings["sample_size"] or shape[1:]
        trained = [self.settings["in_channels"], *([size, size] if isinstance(size, int) else size)]
        require(
            list(shape) == trained,
            f"The diffusion model is for images {trained}, but these are {list(shape)}. Name another "
            "model, or leave `architecture` out to train a small denoiser.",
        )

    def try_bfloat16(self, shape: Sequence[int]) -> None:
        """Use bfloat16 on a CPU from now on, if a probe of this `shape` agrees with float32."""
        draws = Draws(torch.arange(2, device=self.betas.device)).fork("probe")
        x = F.interpolate(draws.uniform(shape[0], 4, 4), list(shape[1:]), mode="bilinear")
        t = x.new_full(x.shape[:1], _PROBED_TIME)
        inputs = diffuse(x, t, draws.fork("noise").normal(*shape)), TIME_LABELS * t
        self.precision = "float32"
        exact = self(*inputs)
        self.precision = "bfloat16"
        if not same_outputs(self(*inputs), exact, torch.bfloat16):
            self.precision = "float32"

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return the noise [N, C, H, W] in x_t [N, C, H, W], at the time labels 999·t [N]."""
        self.check(x.shape[1:])
        asked, known = noise_exponent(labels / TIME_LABELS), -torch.log1p(-self.betas).cumsum(0)
        nearest = asked.clamp(known[0], known[-1])
        below = (known[1:-1] < nearest[:, None]).sum(1)
        steps = below + (nearest - known[below]) / (known[below + 1] - known[below])
        if x.requires_grad and torch.is_grad_enabled():
            # An attacker goes back through all of EPS's passes, whose activations would fill the memory.
            noise = checkpoint(self._noise, x, steps, use_reentrant=False, preserve_rng_state=False)
        elif self.precision == "bfloat16" and x.is_cpu:
            with torch.autocast("cpu", torch.bfloat16):
                noise = self._noise(x.contiguous(memory_format=torch.channels_last), steps)
        else:
            noise = self._noise(x, steps)
        return noise * per_row((torch.expm1(-asked) / torch.expm1(-nearest)).sqrt(), x)

    def _noise(self, x: Tensor, steps: Tensor) -> Tensor:
        # Any further channels hold a learnt variance.
        return self.unet(x, steps).sample[:, : x.shape[1]].to(x.dtype).contiguous()


@dataclass(frozen=True)
class PublishedDiffusion:
    """With these settings, the section `score_network` names a pretrained model and trains none.

    Args:
        architecture: An unconditional DDPM of `diffusers` with weights as safetensors: a repository
            such as `google/ddpm-cifar10-32`, or a folder.
        precision: `auto` lets a run use bfloat16 on a CPU that has instructions for it, if a probe
            agrees with float32. Gradients and a stored guard always use float32.
    """

    architecture: str
    precision: Literal["auto", "float32"] = "auto"

    def load(self, shape: Sequence[int], on_cpu: bool) -> DiffusionModel:
        """Return the model for images of `shape` (C, H, W). `on_cpu` says where the run will be."""
        model = DiffusionModel.load(self.architecture.removeprefix("hf:"))
        model.check(shape)
        if self.precision == "auto" and on_cpu and has_bfloat16_instructions():
            model.try_bfloat16(shape)
        return model
