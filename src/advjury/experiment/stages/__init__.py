"""The stages of a run. `experiment/pipeline.py` has their order."""
