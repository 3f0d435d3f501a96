"""Where the first release had the score tables."""

from advjury.evaluation.tables import FeatureTable, ScoreTable

__all__ = ["FeatureTable", "ScoreTable"]
