"""LiBRe's fine-tuning."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from advjury.detectors import LiBRe
from advjury.errors import require
from advjury.lightning_modules.base import Optimizer, Schedule
from advjury.lightning_modules.fine_tuning_base import Tuning, freeze_unused
from advjury.lightning_modules.stored_settings import UNSAVED
from advjury.networks.candidates import CandidateNetwork
from advjury.networks.layers import find_block
from advjury.support.batches import ImageBatch
from advjury.support.limits import check_pixels
from advjury.support.randomness import Draws
from advjury.support.torch_modes import input_gradients


class LiBReModule(Tuning):
    """Tunes a copy of the classifier whose candidates agree on clean images and not on noisy ones.

    The loss is the cross-entropy of a random candidate for each image, plus max(0, margin − u) on
    noisy copies of half the batch; u is the mean squared difference of two candidates' outputs.
    No attack is used.

    Args:
        candidates: How many copies of the block.
        block: The submodule to copy; by default the last residual block or hidden layer.
        margin: The disagreement wanted on noisy images.
        eps: The uniform noise's radius is drawn from [eps / 2, 2·eps].
        shared_lr: The learning rate outside the block. 0 freezes those layers, which is faster.
        lr: The candidates' learning rate.
        classifier: A module, a checkpoint or `classifier:`'s settings; by default the datamodule's.
    """

    network: CandidateNetwork

    def __init__(
        self,
        candidates: int = 20,
        block: str | None = None,
        margin: float = 0.5,
        eps: float = 16 / 255,
        shared_lr: float = 1e-4,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        schedule: Schedule = "cosine",
        classifier: Any = None,
    ) -> None:
        super().__init__(classifier)
        require(candidates >= 2, f"candidates must be at least 2, not {candidates}.")
        require(margin > 0 and eps > 0, f"margin and eps must be above 0, not {margin} and {eps}.")
        check_pixels("eps", eps)
        require(shared_lr >= 0, f"shared_lr must be at least 0, not {shared_lr}.")
        self.save_hyperparameters(logger=False, ignore=UNSAVED)

    def make_network(self, shape: Sequence[int], classes: int) -> CandidateNetwork:
        classifier = self.classifier
        blank = classifier.normalize.mean.new_full((2, *shape), 0.5)
        block = self.hparams["block"] or find_block(classifier, blank)
        network = CandidateNetwork(classifier, block, self.hparams["candidates"])
        with input_gradients(blank.device):
            logits, _ = network(blank, blank.new_zeros(1, len(blank), dtype=torch.long))
            freeze_unused(list(network.parameters()), logits)
        if self.hparams["shared_lr"] == 0:
            for weight in set(network.parameters()) - set(network.candidates.parameters()):
                weight.requires_grad_(False)
        return network

    def detector(self) -> LiBRe:
        """Return a detector around a frozen copy of the network."""
        state = self.network.state_dict()
        return LiBRe(CandidateNetwork.from_state(self.classifier, state).to(self.device))

    def scheduled(self, optimizer: torch.optim.Optimizer) -> Any:
        copies, group = set(self.network.candidates.parameters()), optimizer.param_groups[0]
        shared = [weight for weight in group["params"] if weight not in copies]
        group["params"] = [weight for weight in group["params"] if weight in copies]
        if shared:
            optimizer.add_param_group({"params": shared, "lr": self.hparams["shared_lr"]})
        return super().scheduled(optimizer)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = self.numbered(batch)
        x, epoch = batch.images, self.current_epoch
        errors = F.cross_entropy(self._logits(x, epoch), batch.labels)
        shortfall = self._shortfall(x[: (len(x) + 1) // 2], epoch).mean()
        return self.log_loss(errors + shortfall, batch)

    def measure(self, batch: ImageBatch) -> dict[str, Tensor]:
        logits, shortfall = self._logits(batch.images), self._shortfall(batch.images)
        return {
            "loss": F.cross_entropy(logits, batch.labels, reduction="none") + shortfall,
            "accuracy": (logits.argmax(1) == batch.labels).float(),
            "shortfall": shortfall,
        }

    def _logits(self, x: Tensor, epoch: int | None = None) -> Tensor:
        draws = Draws.for_images(x, "candidate", self.seed, epoch)
        return self.network(x, draws.integers(self.network.count)[None])[0].float()

    def _shortfall(self, x: Tensor, epoch: int | None = None) -> Tensor:
        """Return max(0, margin − u) [N] on a noisy copy of each image."""
        draws, count = Draws.for_images(x, "noise", self.seed, epoch), self.network.count
        radius = self.hparams["eps"] * (0.5 + 1.5 * draws.fork("radius").uniform(1, 1, 1))
        noisy = (x + radius * (2 * draws.uniform(*x.shape[1:]) - 1)).clamp(0, 1)
        first = draws.fork("first").integers(count)
        second = (first + 1 + draws.fork("second").integers(count - 1)) % count
        outputs = self.network(noisy, torch.stack([first, second]))[1].float().flatten(2)
        return F.relu(self.hparams["margin"] - (outputs[0] - outputs[1]).square().mean(1))
