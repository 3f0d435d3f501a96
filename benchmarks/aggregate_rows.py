"""`advjury aggregate` on a million rows, beside a plain pandas read and write of the same file.

Both run as whole processes, start-up included:  python benchmarks/aggregate_rows.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PANDAS = (
    "import sys, pandas; "
    "pandas.read_csv(sys.argv[1], sep=sys.argv[2], decimal=sys.argv[3])"
    ".to_csv(sys.stdout, index=False)"
)
DIALECTS = {"plain": (",", "."), "semicolons": (";", ",")}


def table(rows: int) -> str:
    """Four detectors at full precision; each image is clean once and attacked in two cells."""
    random = np.random.default_rng(0)
    versions = ["clean,", "pgd,linf", "fgsm,linf", "pgd,l2", "deepfool,l2"]
    shift = (np.arange(rows) % 5 > 0)[:, None]
    scores = 1 / (1 + np.exp(0.5 - shift - random.normal(size=(rows, 4))))
    fooled = random.random(rows) < 0.8
    return "id,attack,cell,fooled,a,b,c,d\n" + "".join(
        f"{row // 5},{versions[row % 5]},{fooled[row]},{a},{b},{c},{d}\n"
        for row, (a, b, c, d) in enumerate(scores.tolist())
    )


def timed(command: list[str], out: Path, rows: int) -> tuple[float, float]:
    """Seconds on the clock and of processor time."""
    start, before = time.perf_counter(), sum(os.times()[2:4])
    with out.open("wb") as file:
        ended = subprocess.run(command, stdout=file, stderr=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start, sum(os.times()[2:4]) - before
    if ended.returncode or out.read_bytes().count(b"\n") != rows + 1:
        sys.exit(f"{command} did not write every row:\n{ended.stderr}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    text = table(options.rows)
    print("dialect,rows,megabytes,advjury_s,advjury_cpu_s,pandas_s,pandas_cpu_s,ratio")
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "scores.csv"), Path(folder, "out.csv")
        for name, (delimiter, mark) in DIALECTS.items():
            size = path.write_text(text.replace(",", delimiter).replace(".", mark))
            commands = (
                [sys.executable, "-m", "advjury", "aggregate", str(path)],
                [sys.executable, "-c", PANDAS, str(path), delimiter, mark],
            )
            runs = [
                [seconds for command in commands for seconds in timed(command, out, options.rows)]
                for _ in range(options.repeats)
            ]
            medians = [statistics.median(column) for column in zip(*runs, strict=True)]
            figures = (f"{x:.2f}" for x in (size / 1e6, *medians, medians[0] / medians[2]))
            print(name, options.rows, *figures, sep=",", flush=True)


if __name__ == "__main__":
    main()
