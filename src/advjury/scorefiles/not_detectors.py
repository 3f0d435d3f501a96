"""This module recognises numeric columns of a score table that describe a row, and do not score it."""

import re

import numpy as np

_CLASS = re.compile(
    r"(?:(?:true|clean|orig|original|adv|pred|predicted|target)_)?(?:label|class|target)s?(?:_id)?"
    r"|y(?:_true|_pred)?|pred|prediction|predicted|(?:ground_)?truth|gt|correct"
    r"|(?:is_)?(?:adv|adversarial|attacked|attack|clean|natural)"
    r"|seed|fold|epoch|batch|steps?|queries|idx|(?:image|img|sample)_(?:id|idx|index)"
)
_BUDGET = re.compile(r"eps|epsilon|budget|norm|(?:l0|l1|l2|linf)(?:_norm|_dist|_distance)?")
SUCCESS = re.compile(r"(?:attack_|is_)?(?:success|successful|succeeded|fooled)")
_MOST_BUDGETS = 20


def plain_name(name: str) -> str:
    """Return a column's name in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", name.lower())


def describes_rows(name: str, values: np.ndarray, natural: np.ndarray | None) -> bool:
    """Return whether a column [N] has both the name and the values of labels or of attack settings.

    The values matter, since `eps` is also a detector. `natural` [N] marks the natural rows.
    """
    if _CLASS.fullmatch(plain_name(name)):
        return bool((values % 1 == 0).all())
    if not _BUDGET.fullmatch(plain_name(name)):
        return False
    is_zero_unattacked = natural is not None and natural.any() and not values[natural].any()
    return bool(
        is_zero_unattacked or len(np.unique(values)) <= min(_MOST_BUDGETS, len(values) // 4)
    )
