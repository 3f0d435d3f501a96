"""A guard's latency and throughput, as multiples of its bare classifier's."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import advjury


def seconds(work: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    start = time.perf_counter()
    work(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guards", nargs="+", help="guard folders with a bundled architecture")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for path in options.guards:
        guard = advjury.Guard.load(path, device=options.device)
        classifier = guard.classifier
        works = {
            "bare": lambda x, c=classifier: c.model(c.normalize(x)),
            "folded": classifier,
            "guard": guard,
        }
        print(f"{path}: {guard.detector} of {', '.join(guard.jury.members)}")
        for size, repeats in ((1, 40), (64, 7)):
            x = torch.rand(size, *guard.shape, device=options.device)
            with torch.inference_mode():  # in turns, so that a busy moment slows all three alike
                rounds = [[seconds(work, x) for work in works.values()] for _ in range(repeats + 1)]
            bare, folded, whole = map(statistics.median, zip(*rounds[1:], strict=True))
            print(
                f"  batch {size}: {1000 * whole:.1f} ms, {size / whole:.0f} images a second; "
                f"{whole / bare:.1f}× the bare model, {whole / folded:.1f}× its folded copy"
            )


if __name__ == "__main__":
    main()
