"""Formats 1 and 2 got some work wrong whose key is still the same. This module says which.

Each function returns the cause in words, or "" if such work was sound. They are asked only about
stored work of those formats.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from advjury.attacks import Attack
from advjury.attacks.adaptive import Adaptive
from advjury.attacks.engine.running import predict
from advjury.data.folders import FolderStore
from advjury.data.stores import Images
from advjury.datamodules.transforms import generators_of
from advjury.detectors.attack_target import JuryTarget
from advjury.networks import Classifier
from advjury.networks.logit_range import are_usual
from advjury.support.code_hash import reachable
from advjury.support.image_files import open_image
from advjury.support.image_headers import is_unusual
from advjury.support.imports import is_bundled

SAMPLED = 8
"""So many images show the range of a classifier's logits."""


def in_images(images: Images) -> str:
    """Name a file among `images` whose header was not followed."""
    store = images.store
    files = (
        [store.files[row] for row in images.ids.tolist()] if isinstance(store, FolderStore) else []
    )
    file = next(filter(_has_unusual_header, files), None)
    return f"an earlier version may have misread files such as '{file.name}'" if file else ""


def in_logits(classifier: Classifier, x: Tensor) -> str:
    """Say if the logits of images `x` [N, C, H, W] lie outside the range that was handled rightly."""
    if are_usual(predict(classifier, x[:SAMPLED].to(classifier.normalize.mean.device))):
        return ""
    return "an earlier version mishandled logits with a mask, a large offset or an extreme scale"


def in_attacks(arms: Iterable[Attack], classifier: Classifier, x: Tensor) -> str:
    """Say if these attacks on images like `x` [N, C, H, W] could be too weak."""
    models = [classifier]
    for arm in arms:
        target = arm._target if isinstance(arm, Adaptive) and arm.needs_gradient else None
        if isinstance(target, JuryTarget) and target.uses_user_code:
            return "an earlier version's attacks could miss the gradient of your own detector"
        models += [arm.surrogate] if isinstance(arm.surrogate, Classifier) else []
    return next(filter(None, (in_logits(model, x) for model in models)), "")


def in_transform(transform: Any) -> str:
    """Say if a training `transform` repeated its draws."""
    repeated = transform is not None and generators_of(transform)
    return "an earlier version gave the transform the same draws in each epoch" if repeated else ""


def in_module(module: Any) -> str:
    """Say if a user's LightningModule could train on attacks that repeated their random starts."""
    parts = () if is_bundled(type(module)) else reachable(module)
    attacks = (p for p in parts if issubclass(p if isinstance(p, type) else type(p), Attack))
    repeated = any(getattr(attack, "random_start", False) for attack in attacks)
    return "an earlier version started its attacks alike in each epoch" if repeated else ""


@functools.cache
def _has_unusual_header(file: Path) -> bool:
    with open_image(file) as image:
        return is_unusual(image)
