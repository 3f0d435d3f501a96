"""A real `advjury serve` on loopback, and real HTTP clients."""

import http.client
import io
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
import torch
from PIL import Image

from advjury import Guard
from tests.guard.test_deploy import CHEAP
from tests.helpers import ADVJURY, command, free_port

KEY = {"X-API-Key": "a key"}


def png(seed, size=(40, 30)):
    pixels = np.random.default_rng(seed).integers(60, 160, (*size, 3), dtype=np.uint8)
    return saved(Image.fromarray(pixels))


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ask(port, body=None, headers=KEY):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(
            *(("GET", "/health") if body is None else ("POST", "/predict")), body, headers
        )
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def serving(folder, *options):
    port, environment = free_port(), os.environ | {"LIT_SERVER_API_KEY": KEY["X-API-Key"]}
    arguments = [*ADVJURY, "serve", str(CHEAP), "--port", str(port), *options]
    with subprocess.Popen(arguments, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            while True:
                assert server.poll() is None
                with suppress(ConnectionError):
                    if ask(port)[0] == 200:
                        break
                time.sleep(0.1)
            yield server, port
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_good_uploads_are_judged_beside_bad_ones_until_sigterm(tmp_path):
    guard, good = Guard.load(CHEAP), [png(seed) for seed in range(12)]
    expected = guard(torch.stack([guard.preprocessing.read(upload) for upload in good]))
    bad = {b"": 400, b"text": 400, good[0][:200]: 400, bytes(600_000): 413}
    bad[saved(Image.new("1", (9000, 9000)))] = 413
    with serving(tmp_path, "--max-upload", "0.5") as (server, port), ThreadPoolExecutor(17) as pool:
        answers = list(pool.map(lambda body: ask(port, body), [*bad, *good]))
        assert [status for status, _ in answers] == [*bad.values(), *[200] * 12]
        assert max(len(text) for _, text in answers) < 200
        rows = [json.loads(text) for _, text in answers[len(bad) :]]
        assert rows[0].keys() == {"label", "class", "confidence", "score", "rejected"}
        for key in ("label", "confidence", "score", "rejected"):
            assert [row[key] for row in rows] == pytest.approx(
                getattr(expected, key).tolist(), abs=1e-3
            )
        assert {ask(port, good[0], headers)[0] for headers in ({}, {"X-API-Key": "no"})} <= {
            401,
            403,
        }

        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(
                "POST", "/predict", good[0][:50], KEY | {"Content-Length": len(good[0])}
            )
            assert ask(port)[0] == 200  # so the request is in hand
            os.killpg(server.pid, signal.SIGTERM)
            time.sleep(1)
            connection.send(good[0][50:])
            assert json.load(connection.getresponse())["score"] == pytest.approx(
                rows[0]["score"], abs=1e-3
            )
        assert server.wait(30) == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_score_can_be_hidden(tmp_path):
    with serving(tmp_path, "--hide-score", "--batch-size", "1") as (server, port):
        assert json.loads(ask(port, png(0))[1]).keys() == {"label", "class", "rejected"}
        server.terminate()
        assert server.wait(30) == 0
        with pytest.raises(ConnectionError):
            ask(port)


def test_a_wrong_port_is_refused(capsys):
    assert command("serve", CHEAP, "--port", 80) == 2 and "1024" in capsys.readouterr().err
