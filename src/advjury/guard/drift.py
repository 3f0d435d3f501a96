"""How far a user's clean traffic is from the images that a guard was calibrated on."""

from typing import NamedTuple, Self

from torch import Tensor

from advjury.evaluation.metrics import detection


class Drift(NamedTuple):
    """What `Guard.calibrate` found. As text it is a few sentences."""

    count: int  # type: ignore[assignment]
    """Of the new images."""
    rejected: int
    """How many of them the old threshold rejects."""
    expected: float
    """The share of the old images that it rejects."""
    auroc: float
    """The chance that a new image scores above an old one: 0.5 if they are alike."""
    p_value: float
    """Of the Kolmogorov-Smirnov test that old and new scores have one distribution."""
    old_threshold: float
    threshold: float

    @classmethod
    def between(cls, old: Tensor, old_threshold: float, new: Tensor, threshold: float) -> Self:
        """From the old guard's scores of the `old` images [M] and of the `new` ones [N]."""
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
            f"({self.rejected / self.count:.1%}), and {self.expected:.1%} of those that it was set on.",
            f"They {verdict} those: AUROC {100 * self.auroc:.1f}, where 50 is alike "
            f"(p = {self.p_value:.2g}).",
            f"The threshold moves from {self.old_threshold:.3f} to {self.threshold:.3f}.",
        ]
        if 2 * self.rejected > self.count:
            lines.append(
                "Warning: the guard took most of them for attacks, and will now catch far fewer. If "
                "they are clean, run the experiment on them instead."
            )
        return "\n".join(lines)
