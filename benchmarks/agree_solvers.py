"""AGREE's closed form against SciPy's SLSQP, on the same images in one run."""

import argparse
import time
import timeit

import numpy as np
import torch

import advjury
from advjury.detectors.aggregation import slsqp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    images = parser.parse_args().images
    members = torch.rand(images, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    closed = advjury.agree(members).numpy()
    fast = float(np.median(timeit.repeat(lambda: advjury.agree(members), number=1, repeat=50)))
    print(f"closed form: {1000 * fast:.2f} ms for {images:,} images")

    solvers = {
        "SLSQP, SciPy's defaults": lambda: [slsqp(row) @ row for row in members.numpy()],
        "SLSQP, converged": lambda: advjury.agree(members, solver="slsqp").numpy(),
    }
    for name, solve in solvers.items():
        start = time.perf_counter()
        difference = np.abs(solve() - closed).max()
        slow = time.perf_counter() - start
        print(f"{name}: {slow:.1f} s, {slow / fast:,.0f}× as long; differs by {difference:.1e}")


if __name__ == "__main__":
    main()
