"""`advjury serve` under real HTTP clients, beside the guard's own batched rate.

python benchmarks/serve.py GUARD IMAGES [--requests 10000] [--clients 16]
"""

import argparse
import http.client
import itertools
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from advjury import Guard
from advjury.support.image_files import find_images
from advjury.support.malloc import keep_freed_memory


def own_rate(folder: Path, files: list[bytes], size: int) -> float:
    """Images a second on batches that are already decoded, over ten seconds."""
    guard = Guard.load(folder)
    x = torch.stack([guard.preprocessing.read(file) for file in files[:size]])
    guard(x)
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + 10:
        count += len(guard(x).label)
    return count / (time.perf_counter() - start)


def megabytes(pid: int) -> float:
    """Resident in a process and its children, on Linux."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return pages * 4096 / 1e6 + sum(megabytes(int(child)) for child in children)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("guard", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    keep_freed_memory()  # as the server does
    files = [path.read_bytes() for path in find_images(options.images)[:500]]
    rate = own_rate(options.guard, files, options.clients)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-m", "advjury", "serve", options.guard, f"--port={port}"]
    )
    mine, memory = threading.local(), []

    def ask(number: int) -> tuple[int, float]:
        connection = vars(mine).setdefault(
            "connection", http.client.HTTPConnection("127.0.0.1", port)
        )
        start = time.perf_counter()
        connection.request("POST", "/predict", files[number % len(files)])
        response = connection.getresponse()
        response.read()
        if (number + 1) % (options.requests // 5) == 0:
            memory.append(megabytes(server.pid))
        return response.status, time.perf_counter() - start

    try:
        for _ in itertools.takewhile(lambda _: server.poll() is None, itertools.count()):
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        start = time.perf_counter()
        with ThreadPoolExecutor(options.clients) as pool:
            statuses, seconds = np.array(list(pool.map(ask, range(options.requests)))).T
        served = options.requests / (time.perf_counter() - start)
    finally:
        server.terminate()
        server.wait()
    print(f"guard {rate:.1f} images/s; served {served:.1f}, or {served / rate:.0%} of that")
    print("latency at 50%, 95% and 99%:", np.percentile(1000 * seconds, [50, 95, 99]).round(), "ms")
    print(f"{(statuses != 200).sum()} errors in {options.requests:,} requests")
    print("MB after each fifth:", np.round(memory))


if __name__ == "__main__":
    main()
