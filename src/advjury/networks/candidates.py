"""LiBRe's network (Deng et al., 2021) is a classifier whose last block exists many times."""

import copy
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Self

import torch
from torch import Tensor, nn

from advjury.errors import InputError, require, unknown
from advjury.networks.classifier import Classifier

# What the running call asks of the block, and where the block leaves its outputs. The classifier's
# own `forward` stands between the two, and calls from several threads must not mix.
_CALL: ContextVar[tuple[Tensor | None, list[Tensor]]] = ContextVar("candidates")


class CandidateNetwork(nn.Module):
    """This is a trainable copy of a classifier, with `candidates` equal copies of one block.

    It stays in evaluation mode, so all candidates keep the classifier's batch statistics.

    Args:
        block: The name of a submodule that maps one tensor to one tensor; see `find_block`.
    """

    def __init__(self, classifier: Classifier, block: str, candidates: int = 20) -> None:
        super().__init__()
        require(candidates >= 2, f"candidates must be at least 2, not {candidates}.")
        names = [name for name, _ in classifier.model.named_modules() if name]
        if block not in names:
            raise unknown("block", block, names)
        self.block, self.count = block, candidates
        with torch.inference_mode(False):
            self.normalize = copy.deepcopy(classifier.normalize)
            self.model = copy.deepcopy(classifier.model).float().requires_grad_()
            parent, _, child = block.rpartition(".")
            copies = _Copies(self.model.get_submodule(block), candidates)
            self.model.get_submodule(parent).add_module(child, copies)
        self.train(False)

    @classmethod
    def from_state(cls, classifier: Classifier, state: Mapping[str, Tensor]) -> Self:
        """Return the network whose `state_dict` is `state`. The classifier lends its architecture."""
        matches = [m for key in state if (m := re.match(r"model\.(.+)\.candidates\.(\d+)\.", key))]
        require(
            matches,
            "The state dict holds no candidates, LiBRe's copies of one block. Pass a "
            "CandidateNetwork's `state_dict()`.",
        )
        network = cls(classifier, matches[0][1], 1 + max(int(match[2]) for match in matches))
        try:
            network.load_state_dict(state)
        except RuntimeError:
            raise InputError(
                "LiBRe's state does not fit this classifier. Pass the classifier that LiBRe was "
                "tuned from."
            ) from None
        return network

    @property
    def candidates(self) -> nn.Module:
        """Return the copies of the block."""
        return self.model.get_submodule(f"{self.block}.candidates")

    def train(self, mode: bool = True) -> Self:
        super().train(False)
        for module in self.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN differentiates it only in training mode
                module.training, module.dropout = True, 0.0
        return self

    def forward(self, x: Tensor, choices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the logits [N, classes] and block outputs [M, N, ...] of images [N, C, H, W].

        Args:
            choices: [M, N] int64, the candidates for each image; by default all. The layers before
                the block run once, and the logits are those of the first choice.
        """
        outputs: list[Tensor] = []
        token = _CALL.set((choices, outputs))
        try:
            logits = self.model(self.normalize(x).float())
        finally:
            _CALL.reset(token)
        require(
            len(outputs) == 1,
            f"Block '{self.block}' must run exactly once in a forward pass. Set `block` to another "
            "submodule.",
        )
        return logits, outputs[0]


class _Copies(nn.Module):
    def __init__(self, block: nn.Module, count: int) -> None:
        super().__init__()
        self.candidates = nn.ModuleList(copy.deepcopy(block) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        choices, outputs = _CALL.get()
        if choices is None:
            outputs.append(torch.stack([candidate(x.clone()) for candidate in self.candidates]))
        else:
            order = choices.flatten().argsort(stable=True)
            sizes = choices.flatten().bincount(minlength=len(self.candidates)).tolist()
            # A candidate that no image chose still runs on one, so DDP finds no unused weights.
            parts = [
                candidate(x[rows] if len(rows) else x[:1].clone())[: len(rows)]
                for candidate, rows in zip(
                    self.candidates, (order % len(x)).split(sizes), strict=True
                )
            ]
            outputs.append(torch.cat(parts)[order.argsort()].unflatten(0, choices.shape))
        return outputs[-1][0].clone()  # the next layer may work in place
