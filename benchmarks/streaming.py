"""Time and peak memory of an evaluation on N and on 10 N images, each in a process of its own."""

import argparse
import csv
import multiprocessing
import resource
import tempfile
from pathlib import Path


def evaluate(out: str, data_dir: str, images: int) -> tuple[float, float]:
    import advjury

    group = {"attack": ["fgsm", "pgd"], "eps": 0.2, "loss": ["ace", "kl", "fr", "gini"]}
    advjury.run(
        {
            "data": {"source": "mnist", "data_dir": data_dir, "fit": 200, "calibration": 100},
            "classifier": {"images": 6000, "epochs": 1},
            "detectors": {"fusion": {"members": "cheap"}},
            "reference_images": 1000,
            "fitting": {"groups": {"pgd": {"attack": "pgd", "eps": 0.2}}},
            "guard": {"images": 10},
            "suites": {"mead": {"images": images, "groups": {"linf": group}}},
        },
        out=out,
    )
    with Path(out, "timings.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if "mead/" in row["name"]]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return sum(float(row["seconds"]) for row in rows), megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="data", help="holds MNIST, or gets it")
    parser.add_argument("--images", type=int, default=800)
    options = parser.parse_args()
    sizes = (10, options.images, 10 * options.images)  # the first run trains what the others share
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as out, context.Pool(1, maxtasksperchild=1) as pool:
        _, small, large = (pool.apply(evaluate, (out, options.data_dir, size)) for size in sizes)
    for size, (seconds, megabytes) in zip(sizes[1:], (small, large), strict=True):
        print(f"{size:,} images: {seconds:.1f} s, {megabytes:,.0f} MB")
    print(f"ratio: {large[0] / small[0]:.1f}× the time, {large[1] / small[1]:.2f}× the memory")


if __name__ == "__main__":
    main()
