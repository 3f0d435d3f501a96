"""This module has the base class of the detectors that read hidden layers."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from advjury.detectors.base import Detector
from advjury.detectors.heads import Head
from advjury.detectors.observation import Observation
from advjury.errors import InputError, require
from advjury.networks import Classifier
from advjury.networks.layers import USUAL, check_layers, find_layers, layouts, pooled

REFERENCE_FIRST = "Call `fit_reference(classifier, x, y)` first, or load a fitted state."
_IMAGES_PER_CLASS = 3


def is_sparse(labels: Tensor) -> bool:
    """Return whether too few of `labels` [N] are alike to show how a class varies."""
    return len(labels) < _IMAGES_PER_CLASS * len(labels.unique())


class LayeredDetector(Detector):
    """This detector compares an image's pooled hidden layers with those of clean images.

    Args:
        layers: Names of the classifier's submodules; found automatically by default. Where there
            are none to find, as in a plain function, the logits stand in.
    """

    automatic_layers: ClassVar[int] = 5
    models_classes: ClassVar[bool] = False
    """The detector has a density for each class, unless the labels are sparse."""
    added_state = (*Detector.added_state, "by_layout")

    widths: Tensor
    """The widths [L] are the sizes of the layers' vectors when the detector was fitted."""
    by_layout: Tensor
    """This is empty in a state of format 1, which pooled every layer as in the usual layout."""

    def __init__(self, head: Head | None, layers: Sequence[str] | None) -> None:
        super().__init__(head)
        require(
            layers is None or (len(layers) > 0 and not isinstance(layers, str)),
            f"layers must be a list of names, not {layers!r}. Leave `layers` out to have them "
            "chosen automatically.",
        )
        self.layers = None if layers is None else tuple(layers)
        self.declare("widths", "by_layout")

    def hidden_layers(self, classifier: Classifier, images: Tensor) -> Sequence[str]:
        if self.layers is None:
            return find_layers(classifier, images, self.automatic_layers)
        check_layers(classifier, images, self.layers)
        return self.layers

    def reference(self, seen: Observation, labels: Tensor) -> dict[str, Tensor]:
        return {f"layer{index}": vector for index, vector in enumerate(self._vectors(seen))}

    def adaptation(self, labels: Tensor) -> str:
        if not self.models_classes or not is_sparse(labels):
            return ""
        return (
            f"has fewer than {_IMAGES_PER_CLASS} images for each class, so it treats all classes "
            "as one. Use more images to have each class modelled."
        )

    def _vectors(self, seen: Observation, by_layout: bool = True) -> list[Tensor]:
        """Return one pooled vector [N, width] for each layer."""
        names = self.hidden_layers(seen.classifier, seen.images)
        axes = layouts(seen.classifier, seen.images, names) if by_layout else [USUAL] * len(names)
        return list(map(pooled, seen.hidden(names), axes)) or [seen.logits]

    def _references(self, rows: Mapping[str, Tensor], least: int) -> list[Tensor]:
        """Return the float64 vectors among `rows`, whose widths are noted."""
        layers = sum(key.startswith("layer") for key in rows)
        vectors = [rows[f"layer{index}"].double() for index in range(layers)]
        require(
            len(vectors[0]) >= least,
            f"{type(self).__name__} needs at least {least} clean images, but got "
            f"{len(vectors[0])}. Use more images.",
        )
        require(
            all(vector.isfinite().all() for vector in vectors),
            "Some hidden layers are NaN or infinite on clean images. Check the classifier.",
        )
        self.widths = torch.tensor([v.shape[1] for v in vectors], device=vectors[0].device)
        self.by_layout = self.widths.new_ones(1)
        return vectors

    def _queries(self, seen: Observation) -> list[Tensor]:
        """Return the float64 vectors of `seen`, which must match the fitted ones."""
        self.require_fitted(self.widths, REFERENCE_FIRST)
        vectors = self._vectors(seen, self.by_layout.numel() > 0)
        widths = [vector.shape[1] for vector in vectors]
        if widths != self.widths.tolist():
            raise InputError(
                f"{type(self).__name__} was fitted on layers of widths {self.widths.tolist()}, but "
                f"these have widths {widths}. Use the same classifier and `layers`, or fit it "
                "again."
            )
        return [vector.double() for vector in vectors]
