"""Loading images and classifiers: `open_sources`, then `load_model`, then `load_data`."""
