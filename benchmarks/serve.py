"""`advjury serve` under real HTTP clients on loopback. It needs Linux, for the service's memory.

python benchmarks/serve.py speed GUARD IMAGES [--form 16] [--seconds 15] [--rounds 3]
python benchmarks/serve.py soak GUARD IMAGES [--requests 10000]

`speed` sets the images served in a second beside the guard's own rate on decoded batches of 16.
`soak` mixes sound requests with damaged, oversized and abandoned ones, and checks every answer and
every line of the log against `Guard`. Each exits with 1 if the service misses its goal.
"""

import argparse
import asyncio
import io
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from advjury import Guard
from advjury.support.image_files import find_images
from advjury.support.malloc import keep_freed_memory

BATCH = 16
LEAST_SHARE = 0.7
MOST_GROWTH = 0.02  # of memory, from the soak's second fifth to its last
MIX = {
    "sound": 70,
    "form with a damaged and an oversized file": 4,
    "damaged": 10,
    "too many bytes": 3,
    "too many pixels": 2,
    "left while uploading": 3,
    "left while uploading a form": 3,
    "left while waiting": 4,
    "stalled": 1,
}


def post(body: bytes, content_type: str = "application/octet-stream", name: str = "") -> bytes:
    """Return a whole request, so that sending it costs the shared cores next to nothing."""
    return (
        f"POST /predict HTTP/1.1\r\nHost: localhost\r\nX-Request-ID: {name}\r\n"
        f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body


def post_form(files: list[bytes], name: str = "") -> bytes:
    """Return a whole request with a form of these `files`."""
    boundary = b"7f3c9a1e5b2d8406"
    head = (
        b'--%s\r\nContent-Disposition: form-data; name="file"; filename="image"\r\n\r\n' % boundary
    )
    body = b"".join(head + file + b"\r\n" for file in files) + b"--%s--\r\n" % boundary
    return post(body, f"multipart/form-data; boundary={boundary.decode()}", name)


class Connection:
    """This is a connection that is kept open between requests."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def ask(self, request: bytes) -> tuple[int, bytes]:
        """Return the answer's status and body."""
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
        return int(head.split()[1]), await self.reader.readexactly(length)


@asynccontextmanager
async def connected(port: int) -> AsyncIterator[Connection]:
    connection = Connection(*await asyncio.open_connection("127.0.0.1", port))
    try:
        yield connection
    finally:
        connection.writer.close()


async def metrics(port: int) -> dict[str, float]:
    """Return the service's metrics that have no labels."""
    async with connected(port) as connection:
        _, text = await connection.ask(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
    families = text_string_to_metric_families(text.decode())
    return {s.name: s.value for family in families for s in family.samples if not s.labels}


@contextmanager
def serving(guard: Path, log: IO[bytes], *options: str) -> Iterator[int]:
    """Run the service, and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "advjury", "serve", str(guard), f"--port={port}", *options]
    with subprocess.Popen(command, stdout=log) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()
    if server.returncode:
        sys.exit(f"The service ended with {server.returncode}.")


def guard_rate(guard: Guard, x: torch.Tensor, seconds: float) -> float:
    """Return the images a second that the guard judges of the batch `x`."""
    start, count = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        count += len(guard(x).label)
    return count / (time.perf_counter() - start)


async def latencies(port: int, requests: list[bytes], clients: int, seconds: float) -> list[float]:
    """Return each request's seconds, from clients that send the next as soon as they have an answer."""
    end, taken = time.perf_counter() + seconds, []

    async def client(number: int) -> None:
        async with connected(port) as connection:
            while (start := time.perf_counter()) < end:
                status, body = await connection.ask(requests[number % len(requests)])
                if status != 200 or b'"error"' in body:
                    sys.exit(f"A sound request got {status}: {body.decode()}")
                taken.append(time.perf_counter() - start)
                number += clients

    await asyncio.gather(*map(client, range(clients)))
    return taken


def speed(options: argparse.Namespace, guard: Guard, files: list[bytes], log: IO[bytes]) -> bool:
    size, clients, seconds = options.form or 1, options.clients, options.seconds
    groups = [files[start : start + size] for start in range(0, len(files) - size + 1, size)]
    requests = [post_form(group) if options.form else post(group[0]) for group in groups]
    x = torch.stack([guard.preprocessing.read(file) for file in files[:BATCH]])
    guard(x)
    alone, served, taken, guard_cpu = [], [], [], []
    with serving(options.guard, log) as port:
        asyncio.run(latencies(port, requests, clients, seconds / 5))
        before = asyncio.run(metrics(port))
        for _ in range(options.rounds):  # in turn, so that a machine's drift favours neither
            start, cpu = time.perf_counter(), time.process_time()
            alone.append(guard_rate(guard, x, seconds / 2))
            guard_cpu.append(
                (time.process_time() - cpu) / (time.perf_counter() - start) / alone[-1]
            )
            start = time.perf_counter()
            answered = asyncio.run(latencies(port, requests, clients, seconds))
            served.append(size * len(answered) / (time.perf_counter() - start))
            taken += answered
        after = asyncio.run(metrics(port))
    used = {name: after[name] - before[name] for name in after}
    images, share = used["advjury_verdicts_total"], np.mean(served) / np.mean(alone)
    print(f"{len(taken):,} requests of {size} from {clients} clients, without an error")
    print(
        f"Images a second: guard {np.mean(alone):.1f}; served {np.mean(served):.1f} ({share:.0%})"
    )
    print("In each round:", ", ".join(f"{s / a:.0%}" for s, a in zip(served, alone, strict=True)))
    print("Latency at 50, 95 and 99%:", np.percentile(taken, [50, 95, 99]).round(3) * 1000, "ms")
    print(
        f"CPU time for an image: guard {1000 * np.mean(guard_cpu):.2f} ms; served "
        f"{1000 * used['process_cpu_seconds_total'] / images:.2f} ms, in batches of "
        f"{images / used['advjury_batches_total']:.1f}"
    )
    print(f"Memory: {after['process_resident_memory_bytes'] / 1e6:,.0f} MB")
    return bool(share >= LEAST_SHARE)


class Soak:
    """This sends the mixture, and notes each way in which an answer differs from `Guard`'s."""

    def __init__(self, guard: Guard, files: list[bytes]) -> None:
        self.guard, self.files = guard, files
        self.verdict = guard(torch.stack([guard.preprocessing.read(file) for file in files]))
        self.most_bytes = max(1_000_000, *map(len, files))
        self.oversized = bytes(self.most_bytes + 1000)
        Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
        self.huge = huge.getvalue()
        self.faults: Counter[str] = Counter()
        self.memory: list[float] = []
        self.stalls: list[asyncio.Task[None]] = []
        self.answered: set[tuple[str, int]] = set()

    def expected(self, image: int) -> dict[str, Any]:
        label = int(self.verdict.label[image])
        accepted = {"label": label, "class": self.guard.class_names.get(label), "rejected": False}
        return {"rejected": True} if self.verdict.rejected[image] else accepted

    async def run(self, port: int, kinds: list[str], clients: int) -> None:
        work = iter(enumerate(kinds))

        async def client() -> None:
            async with connected(port) as connection:
                for number, kind in work:
                    if not await self.goes_right(connection, port, number, kind):
                        self.faults[f"wrong answer to: {kind}"] += 1
                    if (number + 1) % (len(kinds) // 5) == 0:
                        self.memory.append((await metrics(port))["process_resident_memory_bytes"])

        await asyncio.gather(*(client() for _ in range(clients)))
        await asyncio.gather(*self.stalls)
        self.faults["images left in the queue"] = int(
            (await metrics(port))["advjury_queued_images"]
        )

    async def goes_right(self, connection: Connection, port: int, number: int, kind: str) -> bool:
        image, name = number % len(self.files), str(number)
        file = self.files[image]
        damaged, part = file[: len(file) // 3], self.most_bytes // 2
        if kind == "sound":
            self.answered.add((name, 0))
            status, body = await connection.ask(post(file, name=name))
            return (status, json.loads(body)) == (200, self.expected(image))
        if kind.startswith("form"):
            self.answered |= {(name, 0), (name, 3)}
            _, body = await connection.ask(post_form([file, damaged, self.oversized, file], name))
            first, *spoiled, last = json.loads(body)
            right = first == last == {"file": "image"} | self.expected(image)
            return right and [row["status"] for row in spoiled] == [400, 413]
        refused = {
            "damaged": (400, damaged),
            "too many bytes": (413, self.oversized),
            "too many pixels": (413, self.huge),
        }
        if kind in refused:
            status, body = refused[kind]
            return (await connection.ask(post(body)))[0] == status
        if kind == "stalled":
            self.stalls.append(asyncio.create_task(self.stall(port, post(file)[:-10])))
            return True
        async with connected(port) as leaving:
            if kind == "left while waiting":
                leaving.writer.write(post(file, name=name))
            elif kind == "left while uploading":
                leaving.writer.write(post(bytes(part))[:-10])
            else:
                leaving.writer.write(post_form([file, bytes(part)], name)[:-100])
        return True

    async def stall(self, port: int, request: bytes) -> None:
        async with connected(port) as connection, asyncio.timeout(60):
            status, _ = await connection.ask(request)
            self.faults["a stall without 408"] += status != 408 or bool(
                await connection.reader.read()
            )

    def check_log(self, lines: list[dict[str, Any]]) -> float:
        """Compare the log with `Guard`'s verdicts, and return the largest difference of scores."""
        logged = Counter((line["request_id"], line["row"]) for line in lines)
        self.faults["a verdict not logged once"] = sum(logged[key] != 1 for key in self.answered)
        verdict, gaps = self.verdict, []
        for line in lines:
            image = int(line["request_id"]) % len(self.files)
            objected = [name for name, flags in verdict.objected.items() if flags[image]]
            right = int(verdict.label[image]), bool(verdict.rejected[image]), objected
            self.faults["a wrong line"] += (
                line["label"],
                line["rejected"],
                line["objected"],
            ) != right
            gaps.append(abs(line["score"] - float(verdict.score[image])))
        return max(gaps)


def soak(options: argparse.Namespace, guard: Guard, files: list[bytes], log: IO[bytes]) -> bool:
    kinds = random.Random(0).choices(list(MIX), list(MIX.values()), k=options.requests)
    trial = Soak(guard, files)
    with serving(options.guard, log, f"--max-upload={trial.most_bytes / 1e6}") as port:
        asyncio.run(trial.run(port, kinds, options.clients))
    log.seek(0)
    lines = [json.loads(line) for line in log]
    gap, growth = trial.check_log(lines), trial.memory[-1] / trial.memory[1] - 1
    for kind, count in Counter(kinds).most_common():
        print(f"{count:>7,} {kind}")
    rejected = sum(line["rejected"] for line in lines)
    print(f"{len(lines):,} verdicts, {rejected:,} rejections; scores within {gap:.1e} of Guard's")
    print("MB after each fifth:", ", ".join(f"{size / 1e6:,.0f}" for size in trial.memory))
    print("Faults:", dict(+trial.faults) or "none")
    return not +trial.faults and growth <= MOST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("trial", choices=("speed", "soak"))
    parser.add_argument("guard", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--form", type=int, metavar="N", help="speed: send forms of N files")
    parser.add_argument("--seconds", type=float, default=15, help="speed: of load in each round")
    parser.add_argument("--rounds", type=int, default=3, help="speed")
    parser.add_argument("--requests", type=int, default=10_000, help="soak")
    options = parser.parse_args()
    keep_freed_memory()  # as the service does
    files = [path.read_bytes() for path in find_images(options.images)[:500]]
    trial = speed if options.trial == "speed" else soak
    with tempfile.TemporaryFile() as log:
        sys.exit(not trial(options, Guard.load(options.guard), files, log))


if __name__ == "__main__":
    main()
