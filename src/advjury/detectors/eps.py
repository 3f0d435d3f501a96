"""This module has the expected perturbation score (Zhang et al., 2023)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from advjury.attacks import FGSM
from advjury.detectors.base import Detector, Redrawable, TrainedNetwork
from advjury.detectors.eps_kernel import DeepKernel
from advjury.detectors.hidden_layers import REFERENCE_FIRST
from advjury.detectors.numerics import evenly_spaced, finite_log
from advjury.detectors.observation import Observation
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.networks.denoiser import TIME_LABELS, Denoiser, diffuse, noise_scale
from advjury.networks.diffusion_model import DiffusionModel
from advjury.support.limits import check_pixels

_LARGEST_SIDE = 64  # bounds the memory that the references take


class EPS(Redrawable, Detector):
    """EPS compares a diffusion model's score for the image with its scores for clean images.

    It measures how far the expected perturbation score S(x) = meanₜ −noise(x_t, t) / σ(t) lies from
    that of clean images. The paper's score is mean κ(Rᵢ, Rⱼ) + 1 − 2·mean κ(Rᵢ, S(x)) over
    references Rᵢ. The features [N, 2] are −log mean κ(Rᵢ, S(x)), which ranks alike, and the
    logarithm of S's mean square. The kernel is trained on the reference images and their L∞ FGSM
    versions. S is cropped to its central 64×64 pixels. The classifier is called only to make those
    attacks. The kernel's network has no batch norm, and its bandwidths start from the data. The
    default denoiser is trained on t ≤ 0.02 only.

    Args:
        network: Maps x_t [N, C, H, W] in [−1, 1] and time labels 999·t [N] to the predicted noise:
            the one that `EPSModule` trained, `DiffusionModel.load("google/ddpm-cifar10-32")`, or
            another variance-preserving diffusion model with β from 0.1 to 20.
        steps: t runs over 0.001, 0.002, ..., steps / 1000.
        references: The most images that are kept to compare with.
        kernel_steps: How many steps the kernel is trained for.
        kernel_eps: The budget of the attack that the kernel is trained on.
        seed: The seed of the noise, which is the same for every image.
        passes: Run the network at only so many times, spread evenly over the range of `steps`.
            By default it runs at every step, as in the paper.
    """

    tolerates_tf32 = True
    reference_split = "reference"
    reference_versions = 2
    added_settings = ("passes",)
    trained_network = TrainedNetwork(
        "score_network", "advjury.lightning_modules.EPSModule", pretrained=True
    )

    bank: Tensor
    """The bank [references, C, H, W] holds S of clean images."""
    embedded_bank: Tensor

    def __init__(
        self,
        network: nn.Module,
        steps: int = 20,
        references: int = 500,
        kernel_steps: int = 200,
        kernel_eps: float = 1 / 255,
        seed: int = 0,
        passes: int | None = None,
    ) -> None:
        super().__init__()
        require(1 <= steps <= 1000, f"steps must lie between 1 and 1000, not {steps}.")
        require(
            passes is None or 1 <= passes <= steps,
            f"passes must lie between 1 and steps ({steps}), not {passes}.",
        )
        require(references >= 1, f"references must be at least 1, not {references}.")
        require(kernel_steps >= 0, f"kernel_steps must be at least 0, not {kernel_steps}.")
        require(kernel_eps > 0, f"kernel_eps must be above 0, not {kernel_eps}.")
        check_pixels("kernel_eps", kernel_eps)
        self.network = network.eval().requires_grad_(False)
        self.steps, self.references, self.seed = steps, references, seed
        self.kernel_steps, self.kernel_eps, self.passes = kernel_steps, kernel_eps, passes or steps
        self.kernel = DeepKernel()
        self.declare("bank", "embedded_bank")

    @classmethod
    def check_training(
        cls, settings: Mapping[str, Any], module: Mapping[str, Any], where: str
    ) -> None:
        require(
            settings["steps"] <= module["steps"],
            f"{where}.steps exceeds score_network.steps ({module['steps']}). Raise "
            "score_network.steps too.",
        )

    def network_sizes(self) -> list[Any]:
        network = self.network
        if isinstance(network, DiffusionModel):
            return network.sizes()
        assert isinstance(network, Denoiser)
        return [network.channels, network.stem.out_channels, len(network.body) + 1]

    @classmethod
    def blank_network(
        cls, sizes: Sequence[Any], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        return DiffusionModel.blank(*sizes) if isinstance(sizes[0], Mapping) else Denoiser(*sizes)

    def reference_attacks(self) -> list[dict[str, Any]]:
        return [{"attack": "fgsm", "norm": "inf", "eps": self.kernel_eps}]

    def reference(self, seen: Observation, labels: Tensor) -> dict[str, Tensor]:
        attacked = FGSM(eps=self.kernel_eps)(seen.classifier, seen.images, labels)
        return {"natural": self._expected(seen.images), "attacked": self._expected(attacked)}

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        natural = rows["natural"]
        require(
            len(natural) >= 2,
            "EPS needs at least 2 clean images. Pass more, or in a run raise `data.reference`.",
        )
        require(natural.isfinite().all(), "EPS's network returns NaN or infinity. Train it again.")
        self.kernel.fit(natural, rows["attacked"], self.kernel_steps, self._draws(natural.device))
        self.bank = evenly_spaced(natural, self.references)
        self.embedded_bank = self.kernel.embed(self.bank)

    def extract(self, seen: Observation) -> Tensor:
        self.require_fitted(self.bank, REFERENCE_FIRST)
        expected = self._expected(seen.images)
        require(
            expected.shape[1:] == self.bank.shape[1:],
            f"EPS was fitted on maps of shape {list(self.bank.shape[1:])}, but these images give "
            f"{list(expected.shape[1:])}. Use images of the same size, or fit it again.",
        )
        embedded = self.kernel.embed(expected)
        log_kernel = self.kernel(expected.double(), embedded, self.bank, self.embedded_bank)
        score = math.log(len(self.bank)) - log_kernel.logsumexp(1)
        return torch.stack([score.float(), finite_log(expected.square().mean((1, 2, 3)))], 1)

    def _expected(self, x: Tensor) -> Tensor:
        """Return the expected score S [N, C, H, W], cropped."""
        x, draws = x.float(), self._draws(x.device)
        total = torch.zeros_like(x)
        for number in range(1, self.passes + 1):
            step = (number - 0.5) * self.steps / self.passes + 0.5  # the middle of its share
            t = x.new_full(x.shape[:1], step / 1000)
            noisy = diffuse(x, t, draws.fork("noise", number).normal(*x.shape[1:]))
            noise = self.network(noisy, TIME_LABELS * t)
            if not isinstance(noise, Tensor) or noise.shape != x.shape:
                raise InputError(
                    f"EPS's network must return the noise as one tensor {list(x.shape)}. "
                    "Wrap it in a module that does."
                )
            total = total - noise / noise_scale(t)[:, None, None, None]
        top, left = (max(0, side - _LARGEST_SIDE) // 2 for side in x.shape[2:])
        return total[:, :, top : top + _LARGEST_SIDE, left : left + _LARGEST_SIDE] / self.passes
