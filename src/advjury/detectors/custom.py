"""This module wraps other people's detectors: functions, modules and scikit-learn estimators."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from advjury.detectors.base import Detector
from advjury.detectors.estimators import (
    SCORERS,
    EstimatorHead,
    checked_scores,
    estimator_scores,
    is_fitted,
)
from advjury.detectors.observation import Observation
from advjury.detectors.user_gradients import with_gradient
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.networks.layers import find_layers
from advjury.networks.loading.weights import load_weights
from advjury.support.code_hash import identify
from advjury.support.imports import import_object
from advjury.support.storage import fingerprint, read_checkpoint
from advjury.support.torch_modes import input_gradients


class Custom(Detector):
    """This detector wraps anything that gives each image one number.

    The only feature [N, 1] is that number, negated if lower is more suspicious. An unfitted
    estimator's features are its flattened input instead, and `fit` fits a clone: on both classes
    if it is a classifier or regressor, and otherwise on the natural images. An estimator's number
    is its `decision_function`, `predict_proba` for the second class, `score_samples` or `predict`,
    whichever comes first. Where the number has no gradient, an attacker still gets one.

    A guard stores no images, so it keeps an estimator that was fitted on images in skops's format,
    which needs the same version of scikit-learn to load. An unset `random_state` is 0.

    Args:
        detector: The object, its class, or the import path of either: `package.module.name` or
            `folder/file.py:name`. A module is copied and frozen.
        direction: Whether a `higher` or a `lower` number is more suspicious.
        input: It is called with the `images` [N, C, H, W] in [0, 1], with their `logits`
            [N, classes], with the last hidden layer's `features` [N, width], or, for `both`,
            as `detector(classifier, images)` with gradients allowed.
        init_args: Keyword arguments to make it with. With these, even if they are empty, a
            function is taken as a factory.
        weights: A checkpoint to load into a module.
    """

    wraps_code = True

    def __init__(
        self,
        detector: Any,
        direction: Literal["higher", "lower"],
        input: Literal["images", "logits", "features", "both"] = "images",
        init_args: dict[str, Any] | None = None,
        weights: str | None = None,
    ) -> None:
        require(direction in ("higher", "lower"), "direction must be higher or lower.")
        require(
            input in ("images", "logits", "features", "both"),
            "input must be images, logits, features or both.",
        )
        scorer = _make(detector, init_args, weights)
        is_estimator = not isinstance(scorer, nn.Module) and hasattr(scorer, "fit")
        require(
            any(hasattr(scorer, name) for name in SCORERS) if is_estimator else callable(scorer),
            f"The detector must be a function, an nn.Module or an estimator with one of "
            f"{', '.join(SCORERS)}, not {type(scorer).__name__}. (LocalOutlierFactor needs "
            "`novelty: true`.)",
        )
        require(
            not is_estimator or input != "both",
            "An estimator cannot take `input: both`. Set `input` to images, logits or features.",
        )
        sign = 1 if direction == "higher" else -1
        needs_fitting = is_estimator and not is_fitted(scorer)
        super().__init__(EstimatorHead(scorer, sign) if needs_fitting else None)
        self.detector, self.input = scorer, input
        self._sign, self._is_estimator = sign, is_estimator
        self._code = identify(scorer, ignored=self._weights().values())

    @classmethod
    def with_code(cls, settings: Mapping[str, Any], code: Any) -> dict[str, Any]:
        to_make = isinstance(code, type | FunctionType)
        init_args = settings["init_args"] if to_make else None
        return {**settings, "detector": code, "weights": None, "init_args": init_args}

    def fingerprint(self) -> str:
        """Return a hash of the code, the settings and the weights, but not of what `fit` learns.

        It covers the functions and constants that the code names, and installed packages by their
        version, but not files that the code reads.
        """
        return fingerprint(self._code, self._sign, self.input, self._weights())

    def state_to_pass_on(self) -> dict[str, Tensor]:
        state = super().state_to_pass_on()
        if isinstance(self.head, EstimatorHead) and self.input == "images":
            state |= {f"head.{key}": value for key, value in self.head.without_examples().items()}
        return state

    def hidden_layers(self, classifier: Classifier, images: Tensor) -> Sequence[str]:
        if self.input != "features":
            return ()
        names = find_layers(classifier, images, 1)
        require(
            names,
            "Found no hidden layer in the classifier for `input: features`. Use `input: logits`.",
        )
        return names

    def extract(self, seen: Observation) -> Tensor:
        self.hidden_layers(seen.classifier, seen.images)
        inputs = getattr(seen, "images" if self.input == "both" else self.input)
        if self.head.learns:
            return inputs.flatten(1).float()
        score = partial(self._score, seen.classifier)
        return with_gradient(score, inputs, pixels=self.input in ("images", "both"))[:, None]

    def _score(self, classifier: Classifier, inputs: Tensor) -> Tensor:
        if self._is_estimator:
            output = estimator_scores(self.detector, inputs.flatten(1))
        elif self.input == "both":
            with input_gradients(inputs.device):
                output = self.detector(classifier, inputs.clone())
        else:
            output = self.detector(inputs.clone())  # other detectors share the original
        return self._sign * checked_scores(output, inputs)

    def _weights(self) -> dict[str, Any]:
        is_module = isinstance(self.detector, nn.Module)
        return self.detector.state_dict(keep_vars=True) if is_module else {}


def _make(detector: Any, init_args: dict[str, Any] | None, weights: str | None) -> Any:
    scorer = import_object(detector) if isinstance(detector, str) else detector
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        if isinstance(scorer, type) or init_args is not None:
            torch.default_generator.manual_seed(0)  # the same weights in every process
            try:
                scorer = scorer(**(init_args or {}))
            except TypeError as error:
                raise InputError(f"Cannot make {detector}: {error}. Check init_args.") from None
        if not isinstance(scorer, nn.Module):
            require(weights is None, "Only an nn.Module takes `weights`. Leave them out.")
            return scorer
        scorer = copy.deepcopy(scorer).eval().requires_grad_(False)
        if weights is not None:
            load_weights(scorer, read_checkpoint(Path(weights)), Path(weights))
        return scorer
