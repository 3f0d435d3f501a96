"""Small image files for tests that read folders."""

import numpy as np
from PIL import Image

WHOLE = {"held_out": 0.99, "fit": 0, "calibration": 0, "reference": 0}


def picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (6, 6), np.uint8)).save(path)
