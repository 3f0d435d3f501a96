"""Running stages in one folder: whole experiments, and single modules."""
