"""A guard is a classifier with detectors and a threshold, for deployment. It needs no Lightning."""

from advjury.guard.guard import Guard, Verdict

__all__ = ["Guard", "Verdict"]
