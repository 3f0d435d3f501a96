"""A classifier with its detectors and a threshold, for deployment. It needs no Lightning."""

from advjury.guard.guard import Guard, Verdict

__all__ = ["Guard", "Verdict"]
