"""This module measures how far a user's clean images are from a guard's calibration images."""

from typing import NamedTuple, Self

from torch import Tensor

from advjury.evaluation.metrics import detection


class Drift(NamedTuple):
    """This is what `Guard.calibrate` found. As text it is a few sentences."""

    count: int  # type: ignore[assignment]
    """There are this many new images."""
    rejected: int
    """The old threshold rejects this many of the new images."""
    expected: float
    """The old threshold rejects this share of the old images."""
    auroc: float
    """A new image scores above an old one with this probability: 0.5 if they are alike."""
    p_value: float
    """The Kolmogorov-Smirnov test that old and new scores have one distribution gives this."""
    old_threshold: float
    threshold: float

    @classmethod
    def between(cls, old: Tensor, old_threshold: float, new: Tensor, threshold: float) -> Self:
        """Compare the old guard's scores of the `old` images [M] and of the `new` ones [N]."""
        from scipy.stats import ks_2samp

        old, new = old.cpu(), new.cpu()
        p_value = float(ks_2samp(old.numpy(), new.numpy(), method="asymp").pvalue)
        rejected, expected = int((new > old_threshold).sum()), (old > old_threshold).double().mean()
        auroc = detection(old, new).auroc
        return cls(len(new), rejected, float(expected), auroc, p_value, old_threshold, threshold)

    def __str__(self) -> str:
        side = "higher" if self.auroc > 0.5 else "lower"
        verdict = f"score {side} than" if self.p_value < 0.01 else "score much like"
        lines = [
            f"The old threshold rejects {self.rejected:,} of these {self.count:,} images "
            f"({self.rejected / self.count:.1%}), and {self.expected:.1%} of its own calibration "
            "images.",
            f"The new images {verdict} the old ones: AUROC {100 * self.auroc:.1f}, where 50 is "
            f"alike (p = {self.p_value:.2g}).",
            f"The threshold moves from {self.old_threshold:.3f} to {self.threshold:.3f}.",
        ]
        if 2 * self.rejected > self.count:
            lines.append(
                "Warning: the guard took most of the new images for attacks, and with the new "
                "threshold will catch far fewer real attacks. If the images are clean, make a new "
                "guard from them with `advjury run`."
            )
        return "\n".join(lines)
