"""Each module here makes a part of a run's report."""
