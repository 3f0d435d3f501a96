"""This module finds out from the pixels whether attacked images were made from their supposed sources.

Distance alone proves nothing, since an attack may be unbounded. So a pairing is refuted only by
evidence of another origin. Likeness is the absolute correlation of thumbnails, which noise,
clipping and a change of contrast hardly move.
"""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 12
_SOURCES_AT_ONCE, _ROWS_AT_ONCE = 256, 2048
_FEWEST_FOR_RANKS = 8
_CHANCE_RANK = 0.7  # sources that say nothing of their attacked images have 0.5
_MOST_LUCKY_MATCHES = 3  # chance makes one image the closest to its source
_SAME = 1e-3  # unlikeness below this is rounding


class PairCheck:
    """This keeps thumbnails of `count` attacked images, which arrive in `batches` [N, C, H, W]."""

    def __init__(self, batches: Iterable[Tensor], count: int) -> None:
        start = 0
        for batch in batches:
            small = _thumbnails(batch)
            if start == 0:
                self._thumbnails = small.new_empty(count, small.shape[1])
            self._thumbnails[start : start + len(small)] = small
            start += len(small)

    def objection(self, x: Tensor, rows: list[int], name: Callable[[int], str]) -> str:
        """Return why the attacked `rows` cannot be attacks on `x` [N, C, H, W] in turn, or "".

        `name` gives the words for an attacked row.
        """
        pieces = math.ceil(len(rows) / _SOURCES_AT_ONCE)
        parts = (t.tensor_split(pieces) for t in (_thumbnails(x), torch.tensor(rows, device="cpu")))
        for sources, paired in zip(*parts, strict=True):
            if swap := self._swap(sources, paired):
                wrong, right = map(name, swap)
                return f"{wrong} is unlike its clean image, which matches {right} instead"
            if _are_strangers(sources, self._thumbnails[paired]):
                return "they are no more like their clean images than like any others"
        return ""

    def _swap(self, sources: Tensor, paired: Tensor) -> tuple[int, int] | None:
        """Return a row that is paired with a source, and another row that is clearly made from it."""
        parts = self._thumbnails.split(_ROWS_AT_ONCE)
        gaps = torch.cat([_unlikeness(sources, part) for part in parts], 1).clamp_(min=_SAME)
        if gaps.shape[1] < 2:
            return None
        gap = gaps.gather(1, paired[:, None])[:, 0]
        closest, places = gaps.topk(2, largest=False)
        best, second = closest.unbind(1)
        unlike = (gap > 2 * best) & (gap > 0.1 * gaps.median(1).values)
        claimed = unlike & (2 * best < second)
        certain = claimed & (8 * best < gap) & (4 * best < second)
        # A rotation hides many sources, and one of them may have a near copy among the others.
        unexplained = unlike & ~claimed
        rare = certain.any() and 10 * int(unexplained.sum()) <= int((~unlike).sum())
        common = int(claimed.sum()) >= max(3, len(gap) / 5) or 2 * int(certain.sum()) > len(gap)
        if not (rare or common):
            return None
        clearest = int((claimed * gap / best).argmax())
        return int(paired[clearest]), int(places[clearest, 0])


def _are_strangers(sources: Tensor, attacked: Tensor) -> bool:
    """Return whether the `attacked` [N, F] look like clean images, but not like their `sources`."""
    if len(sources) < _FEWEST_FOR_RANKS:
        return False
    gaps, among_sources = _unlikeness(sources, attacked), _unlikeness(sources, sources)
    if int((gaps.diagonal() == gaps.amin(1)).sum()) > _MOST_LUCKY_MATCHES:
        return False
    # A rotation or shift moves the values of an image, and keeps their distribution.
    values = [part.float().sort(1).values for part in (sources, attacked)]
    if max(_rank_of_pairs(gaps), _rank_of_pairs(torch.cdist(values[0], values[1]))) > _CHANCE_RANK:
        return False
    # An attack that leaves nothing of its source leaves noise or a blank, and not a third image.
    others = ~torch.eye(len(gaps), dtype=torch.bool, device=gaps.device)
    near, usual = (float(g.where(others, 1).amin(1).median()) for g in (gaps, among_sources))
    before, after = (float(part.std(1).median()) for part in values)
    same_contrast = 0.6 * before < after < 1.4 * before
    natural = same_contrast and 1 - near > 0.7 * (1 - usual) and near < 2 * usual
    return natural and float(gaps.diagonal().median()) > 10 * _SAME


def _rank_of_pairs(gaps: Tensor) -> float:
    """Return the share of the `gaps` [N, N] that are wider than their row's diagonal one."""
    return float((gaps > gaps.diagonal()[:, None]).sum()) / (len(gaps) * (len(gaps) - 1))


def _thumbnails(x: Tensor) -> Tensor:
    """Return images [N, C, H, W] as uint8 [N, F] on the CPU."""
    size = min(_SIDE, x.shape[2]), min(_SIDE, x.shape[3])
    small = F.adaptive_avg_pool2d(x.detach().float(), size)
    return (255 * small).round().byte().flatten(1).cpu()


def _unlikeness(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 − |correlation| [N, M] between the thumbnails `first` [N, F] and `second` [M, F]."""
    left, right = (F.normalize(t - t.mean(1, True)) for t in (first.float(), second.float()))
    return 1 - (left @ right.T).abs()
