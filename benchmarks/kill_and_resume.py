"""Kill the smoke experiment with SIGKILL at seeded moments, resume it, and compare the outcome."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

# Forked from a process that has done the imports, so that every kill lands in real work.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["advjury.experiment.api", "sklearn.linear_model", "torch._dynamo"])


def smoke(out: Path) -> None:
    from advjury.cli import main

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    main(["run", "smoke", "--out", str(out), "--set", "checkpoint_seconds=0"])


def run(out: Path, limit: float | None = None) -> int | None:
    process = FORKS.Process(target=smoke, args=(out,))
    process.start()
    process.join(limit)
    process.kill()
    process.join()
    return process.exitcode


def outcome(out: Path) -> dict[Path, bytes]:
    files = [out / "results.csv", *out.rglob("*.safetensors")]
    return {file.relative_to(out): file.read_bytes() for file in files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    wanted = parser.parse_args().kills
    moments, kills, same = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder, "warm-up"), 0)
        start = time.monotonic()
        if run(Path(folder, "whole")) != 0:
            sys.exit("The uninterrupted run failed.")
        seconds, expected = time.monotonic() - start, outcome(Path(folder, "whole"))
        while kills < wanted:
            with tempfile.TemporaryDirectory() as out:
                if run(Path(out), moments.uniform(0, seconds)) == 0:
                    continue  # it had already finished
                kills += 1
                same += run(Path(out)) == 0 and outcome(Path(out)) == expected
    print(f"{same} of {kills} killed runs resumed to the same bytes in all {len(expected)} files.")
    sys.exit(same != kills)


if __name__ == "__main__":
    main()
