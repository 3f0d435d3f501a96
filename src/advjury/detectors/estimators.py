"""This module fits, scores and stores users' scikit-learn estimators, and never pickles one."""

import copy
import io
import re
import zipfile
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advjury.detectors.heads import FIT_FIRST, Head, Logistic, check_examples
from advjury.detectors.user_gradients import with_gradient
from advjury.errors import InputError, NonFiniteScoreError, first_line, require
from advjury.support.image_copies import holds_copies
from advjury.support.torch_modes import is_traced

SCORERS = ("decision_function", "predict_proba", "score_samples", "predict")
# Fitting makes these parts, which hold only numbers. skops does not trust them unasked.
_FITTED_PARTS = re.compile(
    r"sklearn\.(tree\._tree|calibration|_loss\.\w+|neural_network\._stochastic_optimizers"
    r"|ensemble\._hist_gradient_boosting\.(binning|predictor))\._?[A-Z]\w+"
)


class EstimatorHead(Head):
    """This head stores an estimator's examples, and refits it after loading.

    That works with any version of scikit-learn. Where the examples are images, a guard stores
    `without_examples` instead.
    """

    examples: Tensor
    adversarial: Tensor
    to_log_odds: Tensor
    """These are a slope and an intercept. The slope is positive, so the direction stands."""
    packed: Tensor
    """In place of the examples, these bytes [B] may hold the fitted estimator in skops's format."""
    added_state = ("packed",)

    def __init__(self, estimator: Any, sign: int) -> None:
        super().__init__()
        self._template, self._sign, self._fitted = copy.deepcopy(estimator), sign, None
        self.declare("examples", "adversarial", "to_log_odds", "packed")

    def fit(self, features: Tensor, adversarial: Tensor) -> None:
        check_examples(features, adversarial)
        self.examples, self.adversarial, self._fitted = features.detach(), adversarial, None
        self.packed = self.packed[:0]
        scores, platt = self._scores(features), Logistic()
        platt.fit(scores[:, None], adversarial)
        slope = platt.weight[0].clamp(min=1e-3 / scores.std().clamp(min=1e-12))
        self.to_log_odds = torch.stack(
            [slope, platt.bias[0] + (platt.weight[0] - slope) * scores.mean()]
        )

    def forward(self, features: Tensor) -> Tensor:
        self.require_fitted(self.to_log_odds, FIT_FIRST)
        return with_gradient(self._scores, features) * self.to_log_odds[0] + self.to_log_odds[1]

    def _scores(self, features: Tensor) -> Tensor:
        if self._fitted is None:
            self._fitted = self._unpacked(self.packed) if len(self.packed) else self._refit()
        return self._sign * checked_scores(estimator_scores(self._fitted, features), features)

    def without_examples(self) -> dict[str, Tensor]:
        """Return buffers that hold the fitted estimator in place of its examples.

        Return none if the estimator itself keeps examples, or cannot be stored as it is.
        """
        import skops.io

        if not len(self.examples):
            return {}
        scores = self._scores(self.examples[:8])
        with suppress(Exception):  # a user's estimator can hold anything
            content = skops.io.dumps(self._fitted)
            packed = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            again = estimator_scores(self._unpacked(packed), self.examples[:8])
            same = torch.allclose(self._sign * checked_scores(again, self.examples[:8]), scores)
            if same and not holds_copies(_arrays(content), self._learnt_from()[0]):
                empty = self.examples.new_empty(0)
                return {"examples": empty, "adversarial": empty, "packed": packed}
        return {}

    def _unpacked(self, packed: Tensor) -> Any:
        """Build the stored estimator from skops's safe types, and those that the caller's own has."""
        import skops.io

        content = packed.cpu().numpy().tobytes()
        try:
            given = skops.io.get_untrusted_types(data=skops.io.dumps(self._template))
            parts = filter(_FITTED_PARTS.fullmatch, skops.io.get_untrusted_types(data=content))
            return skops.io.loads(content, [*given, *parts])
        except Exception as error:  # the reader raises errors of many kinds
            raise InputError(
                f"The stored estimator cannot be loaded ({first_line(error)}). Pass the same kind "
                "of estimator as in the run, with the same version of scikit-learn."
            ) from None

    def _learnt_from(self) -> tuple[Tensor, ...]:
        """Return the arguments of the estimator's `fit`: examples [N, F] and perhaps labels [N]."""
        from sklearn.base import is_classifier, is_regressor

        if is_classifier(self._template) or is_regressor(self._template):
            return self.examples.double(), self.adversarial.long()
        return (self.examples[self.adversarial == 0].double(),)

    def _refit(self) -> Any:
        from sklearn.base import clone

        estimator = clone(self._template)
        unseeded = [
            k for k, v in estimator.get_params().items() if "random_state" in k and v is None
        ]
        estimator.set_params(**dict.fromkeys(unseeded, 0))
        return estimator.fit(*(part.cpu().numpy() for part in self._learnt_from()))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._fitted = None
        super()._load_from_state_dict(*args, **kwargs)


def _arrays(content: bytes) -> list[Tensor]:
    """Return the arrays of numbers in a skops file."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = (name for name in archive.namelist() if name.endswith(".npy"))
        arrays = [np.load(io.BytesIO(archive.read(name)), allow_pickle=False) for name in names]
    return [torch.from_numpy(a.astype(np.float32)) for a in arrays if a.dtype.kind in "fiu"]


def is_fitted(estimator: Any) -> bool:
    """Return whether a scikit-learn estimator has been fitted."""
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    except AttributeError:
        raise InputError(
            f"{type(estimator).__name__} has `fit`, but is not a scikit-learn estimator. Derive it "
            "from BaseEstimator, or pass its scoring function as the detector."
        ) from None
    return True


def estimator_scores(estimator: Any, features: Tensor) -> np.ndarray:
    """Return the estimator's numbers [N] for `features` [N, F]."""
    if len(features) == 0:
        return np.empty(0)
    method = next(name for name in SCORERS if hasattr(estimator, name))
    output = getattr(estimator, method)(features.detach().cpu().double().numpy())
    return output[:, 1] if method == "predict_proba" and output.shape[1] == 2 else output


def checked_scores(output: Any, inputs: Tensor) -> Tensor:
    """Return `output` as float64 scores [N] on the device of `inputs` [N, ...]."""
    try:
        copied = output if isinstance(output, Tensor) else np.array(output, dtype=np.float64)
        scores = torch.as_tensor(copied, dtype=torch.float64, device=inputs.device)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The detector must return a tensor or an array, not {type(output).__name__}."
        ) from None
    require(
        scores.shape in ((inputs.shape[0],), (inputs.shape[0], 1)),
        f"The detector must return one score for each of {inputs.shape[0]} images, not shape "
        f"{list(scores.shape)}. Reduce its output to [N].",
    )
    if not is_traced(scores) and not scores.isfinite().all():
        raise NonFiniteScoreError(
            "The detector returned NaN or infinity. Clamp its logarithms and divisions."
        )
    return (scores if inputs.requires_grad else scores.detach()).flatten()
