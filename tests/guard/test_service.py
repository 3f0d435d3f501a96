"""A real `advjury serve` on loopback, and real HTTP clients."""

import ctypes
import http.client
import io
import json
import math
import multiprocessing
import os
import re
import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from advjury import Guard
from advjury.cli import main
from advjury.guard.service import monitoring, server, uploads
from advjury.guard.service.judge import Ruling, Source
from tests.guard.test_deploy import VETO
from tests.helpers import ROOT, command, free_port

KEY = {"X-API-Key": "a key"}
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}
RATE = 0.5  # so that both verdicts are common
# An image of one of these grey levels makes the served guard misbehave.
WAITS, FAILS, BREAKS, FREEZES = 1, 2, 3, 4


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def grey(level):
    return saved(Image.new("L", (8, 8), level))


def part(content, name="a.png", more=""):
    filename = "" if name is None else f'; filename="{name}"'
    head = f'--edge\r\nContent-Disposition: form-data; name="any"{filename}\r\n{more}\r\n'
    return head.encode() + content + b"\r\n"


def form(*parts):
    return b"".join(parts) + b"--edge--\r\n"


def until(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.02)
    raise AssertionError("It never came about.")


def _serve(arguments, folder, constants):
    os.chdir(folder)
    os.environ["LIT_SERVER_API_KEY"] = KEY["X-API-Key"] + "\n"
    for number, name in ((1, "log"), (2, "errors")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT), number)
    for name, value in constants.items():
        setattr(server if hasattr(server, name) else uploads, name, value)
    forward, broken = Guard.forward, []

    def misbehaving(guard, x):
        levels = {round(255 * float(image.max())) for image in x}
        if WAITS in levels:
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.02)
        if FREEZES in levels:
            ctypes.PyDLL(None).sleep(600)  # which keeps the GIL
        broken.extend(levels & {BREAKS})
        if broken or FAILS in levels:
            raise RuntimeError("The score was 12.345")
        return forward(guard, x)

    Guard.forward = misbehaving
    main(arguments)


@dataclass
class Served:
    process: multiprocessing.Process
    port: int
    folder: Path

    def connection(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, headers=KEY):
        with self.connection() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def predict(self, body, headers=None):
        status, text, _ = self.ask("/predict", body, KEY | (headers or {}))
        return status, json.loads(text)

    def begin(self, start, length=None):
        """Return a socket that has sent a request's headers and the `start` of its body."""
        client = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = "POST /predict HTTP/1.1\r\nHost: x\r\nX-API-Key: a key\r\nContent-Length: {}\r\n\r\n"
        client.sendall(head.format(length or len(start)).encode() + start)
        return client

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {
            " ".join([sample.name.removeprefix("advjury_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def log(self):
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines()]

    def errors(self):
        return (self.folder / "errors").read_text()

    def occupy(self):
        """Return the socket of a request that keeps the guard busy until `release`."""
        client = self.begin(grey(WAITS))
        until((self.folder / "waiting").exists)
        return client

    def release(self):
        (self.folder / "waiting").unlink()

    def exit_code(self):
        self.process.join(60)
        return self.process.exitcode


@contextmanager
def serving(folder, *options, **constants):
    port = free_port()
    arguments = ["serve", str(VETO), f"--port={port}", f"--false-alarm-rate={RATE}", *options]
    context = multiprocessing.get_context("forkserver")  # the helpers' one, which has the imports
    served = Served(
        context.Process(target=_serve, args=(arguments, folder, constants)), port, folder
    )

    def ready():
        assert served.process.is_alive(), served.errors()
        with suppress(ConnectionError):
            return served.ask("/health")[0] == 200

    served.process.start()
    try:
        until(ready)
        yield served
    finally:
        served.process.kill()
        served.process.join()


def status_of(client):
    with client, closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status


@pytest.fixture(scope="module")
def guard():
    return Guard.load(VETO, false_alarm_rate=RATE)


@pytest.fixture(scope="module")
def good(guard):
    """Return files, of which `Guard` accepts some and rejects others, and its verdict on them."""
    bands = np.load(VETO.parents[2] / "v1/bands.npz")["images"][:24]
    files = [saved(Image.fromarray(pixels)) for pixels in bands]
    x = torch.stack([guard.preprocessing.read(file) for file in files])
    # The threshold is one calibration image's score, which another batch may round either way.
    clear = (guard(x).score - guard.threshold).abs() > 1e-3
    files, verdict = list(compress(files, clear)), guard(x[clear])
    assert 0 < verdict.rejected.sum() < len(files)
    return files, verdict


@pytest.fixture(scope="module")
def answers(guard, good):
    rows = zip(good[1].label.tolist(), good[1].rejected.tolist(), strict=True)
    return [
        {"rejected": True}
        if rejected
        else {"label": label, "class": guard.class_names.get(label), "rejected": False}
        for label, rejected in rows
    ]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    options = "--max-upload=0.5", "--max-queue=40"
    with serving(tmp_path_factory.mktemp("served"), *options, _BUFFERED_BYTES=0) as service:
        yield service


def test_good_uploads_get_the_guards_verdicts_and_no_scores_beside_bad_ones(served, good, answers):
    bad = {b"": 400, b"text": 400, good[0][0][:200]: 400, bytes(600_000): 413}
    bad[saved(Image.new("1", (9000, 9000)))] = 413
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(served.predict, [*bad, *good[0]]))
    assert [status for status, _ in replies] == [*bad.values(), *[200] * len(answers)]
    assert all(len(body["detail"]) < 200 for _, body in replies[: len(bad)])
    assert [body for _, body in replies[len(bad) :]] == answers


def test_a_bad_file_spoils_only_its_row_of_a_form(served, good, answers):
    files = good[0]
    body = form(
        part(files[0], "größe.png"),
        part(b"a caption", None),
        part(b"", ""),  # a browser's empty file input
        part(b"text", "bad"),
        part(bytes(2_000_000), "large"),
        part(grey(FAILS), "fails"),
        part(files[1], None, "Content-Type: image/png\r\n"),
    )
    before = served.metrics()
    status, rows = served.predict(body, FORM)
    assert status == 200
    assert [rows[0], rows[-1]] == [{"file": "größe.png"} | answers[0], {"file": ""} | answers[1]]
    assert [(row["file"], row["status"], row["rejected"]) for row in rows[1:-1]] == [
        ("bad", 400, True),
        ("large", 413, True),
        ("fails", 500, True),
    ]
    assert "12.345" not in json.dumps(rows) and "12.345" in served.errors()
    assert served.metrics()["errors_total 500"] == before["errors_total 500"] + 1
    assert served.ask("/health")[0] == 200


def test_a_form_may_be_larger_than_a_batch_and_arrive_in_any_pieces(served, good, answers):
    body = form(*map(part, good[0]))
    pieces = (body[start : start + 37] for start in range(0, len(body), 37))
    assert served.predict(pieces, FORM) == (200, [{"file": "a.png"} | row for row in answers])


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (form(part(b"a caption", None)), FORM, 400, "no file"),
        (part(grey(9)), FORM, 400, "cut short"),
        (b"--edge?", FORM, 400, "malformed"),
        (form(part(grey(9))), {"Content-Type": "multipart/form-data"}, 400, "malformed"),
        (form(*[part(grey(9))] * 41), FORM, 413, "40 files"),
        (form(*[part(b"", None)] * 1001), FORM, 413, "fields"),
        ([bytes(100_000)] * 6, {}, 413, "0.5 MB"),  # in chunks, with no length
        (grey(FAILS), {}, 500, "failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why_and_frees_its_places(served, body, headers, status, words):
    found, answer = served.predict(body, headers)
    assert found == status and words in answer["detail"]
    assert served.metrics()["queued_images"] == 0


def test_a_refusal_reaches_a_client_that_closes_its_connections(served):
    url = f"http://127.0.0.1:{served.port}/predict"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        opener.open(urllib.request.Request(url, bytes(30_000_000), KEY))


def test_all_but_the_openapi_page_needs_the_key(served):
    for path, body in (("/predict", grey(9)), ("/health", None), ("/metrics", None)):
        for wrong in ({}, {"X-API-Key": ""}, {"X-API-Key": "é"}, {"Authorization": "Bearer no"}):
            assert served.ask(path, body, wrong)[0] == 401
        assert served.ask(path, body, {"Authorization": "Bearer a key"})[0] == 200
    assert "openapi.json" in served.ask("/docs", headers={})[1]
    paths = json.loads(served.ask("/openapi.json", headers={})[1])["paths"]
    assert paths.keys() == {"/predict", "/health", "/metrics"}
    assert "multipart/form-data" in paths["/predict"]["post"]["requestBody"]["content"]


def test_health_also_answers_head(served):
    with served.connection() as connection:
        connection.request("HEAD", "/health", headers=KEY)
        assert connection.getresponse().status == 200


def test_each_verdict_is_logged_with_its_request_and_its_guard(served, guard, good):
    files, verdict = good
    served.predict(form(*map(part, files)), FORM | {"X-Request-ID": "mine-1"})
    guard_id = f"{json.loads((VETO / 'guard.json').read_text())['checksum']}@{RATE}"
    assert json.loads(served.ask("/health")[1]) == {"status": "ok", "guard": guard_id}
    lines = [line for line in served.log() if line["request_id"] == "mine-1"]
    assert len(lines) == len(files) and len(verdict.objected) > 1
    for row, line in enumerate(lines):
        assert line.pop("time") and line == {
            "request_id": "mine-1",
            "row": row,
            "client": "127.0.0.1",
            "guard": guard_id,
            "label": verdict.label[row],
            "confidence": pytest.approx(float(verdict.confidence[row]), abs=1e-3),
            "score": pytest.approx(float(verdict.score[row]), abs=1e-3),
            "threshold": guard.threshold,
            "rejected": verdict.rejected[row],
            "objected": [name for name, flags in verdict.objected.items() if flags[row]],
        }
    headers = served.ask("/predict", files[0], KEY | {"X-Request-ID": "x" * 500})[2]
    assert served.log()[-1]["request_id"] == headers["X-Request-ID"] != "x" * 500
    assert set(map(str.lower, headers)) == {
        "date",
        "content-length",
        "content-type",
        "x-request-id",
    }


def test_metrics_count_what_happened_and_tell_no_score(served, guard, good):
    before = served.metrics()
    served.predict(form(*map(part, good[0])), FORM)
    served.predict(b"text")
    served.ask("/no/such/path")
    after, rejections = served.metrics(), [line["rejected"] for line in served.log()]
    for name, increase in {
        "requests_total /predict 200": 1,
        "requests_total /predict 400": 1,
        "requests_total other 404": 1,
        "errors_total 400": 1,
        "request_duration_seconds_count": 2,
        "verdicts_total": len(good[0]),
        "rejections_total": good[1].rejected.sum(),
    }.items():
        assert after[name] - before.get(name, 0) == increase, name
    assert after["recent_rejection_rate"] == pytest.approx(np.mean(rejections))
    assert (after["calibrated_rejection_rate"], after["healthy"]) == (RATE, 1)
    text = served.ask("/metrics")[1]
    assert not any(word in text for word in ("score", str(guard.threshold), *guard.voters))


def test_the_documented_alerts_use_metrics_that_exist(served):
    names = set(re.findall(r"advjury_(\w+)", (ROOT / "docs/how-to/deploy.md").read_text()))
    assert names and names <= {name.split()[0] for name in served.metrics()}


def test_the_recent_rate_forgets_old_verdicts(guard, capsys):
    monitor = monitoring.Monitor(guard, "id")

    def rate_after(count, rejected):
        monitor.record([Ruling(Source("a", 0, None), 0, 1, None, rejected, [])] * count)
        return monitor.registry.get_sample_value("advjury_recent_rejection_rate")

    assert math.isnan(monitor.registry.get_sample_value("advjury_recent_rejection_rate"))
    assert [rate_after(1000, False), rate_after(250, True)] == [0, 0.25]
    assert capsys.readouterr().out.count("\n") == 1250


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(served):
    first, before = served.occupy(), served.metrics()
    others = [served.begin(grey(9)) for _ in range(39)]
    until(lambda: served.metrics()["queued_images"] == 40)
    status, _, headers = served.ask("/predict", grey(9))
    assert (status, headers["Retry-After"], served.ask("/health")[0]) == (503, "1", 200)
    for client in others[16:]:
        client.close()
    until(lambda: served.metrics()["queued_images"] == 17)
    served.release()
    assert [status_of(client) for client in (first, *others[:16])] == [200] * 17
    after = served.metrics()
    counted = ("verdicts_total", "errors_total 499")
    assert [after[name] - before[name] for name in counted] == [17, 23]
    assert after["batches_total"] - before["batches_total"] <= 3


def test_unfinished_uploads_take_no_places_and_only_so_much_memory(served):
    before = served.metrics()
    clients = [served.begin(b"abc", 9999) for _ in range(50)]
    assert served.predict(grey(9))[0] == 200
    clients += [served.begin(bytes(400_000), 450_000) for _ in range(3)]  # there is room for two
    until(lambda: served.metrics()["errors_total 503"] == before["errors_total 503"] + 1)
    for client in clients:
        client.close()
    until(lambda: served.metrics()["errors_total 499"] == before["errors_total 499"] + 52)
    assert served.predict(bytes(400_000))[0] == 400


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
def test_trusted_callers_get_scores_and_a_stop_finishes_what_is_in_hand(
    tmp_path, guard, good, stop
):
    files, verdict = good
    with serving(tmp_path, "--no-hide-score", "--batch-size=1") as served:
        for row, file in enumerate(files):
            assert served.predict(file)[1] == {
                "label": verdict.label[row],
                "class": guard.class_names.get(int(verdict.label[row])),
                "confidence": pytest.approx(float(verdict.confidence[row]), abs=1e-3),
                "score": pytest.approx(float(verdict.score[row]), abs=1e-3),
                "rejected": verdict.rejected[row],
            }
        judging, uploading = served.occupy(), served.begin(files[0][:50], len(files[0]))
        assert served.ask("/health")[0] == 200  # so the second request is in hand
        os.kill(served.process.pid, stop)
        with pytest.raises(ConnectionError):
            until(lambda: not served.ask("/health"))
        uploading.sendall(files[0][50:])
        served.release()
        assert [status_of(judging), status_of(uploading), served.exit_code()] == [200, 200, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"log", "errors"}
    assert served.errors().count("\n") == 1


def test_stalled_clients_are_dropped_and_a_stuck_guard_ends_the_service(tmp_path):
    with serving(tmp_path, "--timeout=1", STALL_SECONDS=1, GRACE_SECONDS=3) as served:
        stalled = [socket.create_connection(("127.0.0.1", served.port), 60) for _ in range(2)]
        stalled[0].sendall(b"POST /predict HTTP/1.1\r\nHo")
        with served.begin(b"abc", 9999) as uploading, uploading.makefile("rb") as reply:
            assert reply.read().startswith(b"HTTP/1.1 408")
        for client in stalled:
            with client, suppress(ConnectionResetError):
                assert client.recv(1) == b""
        assert status_of(served.occupy()) == 504
        until(lambda: "guard is stuck" in served.ask("/health")[1])
        assert (served.ask("/health")[0], served.predict(grey(9))[0]) == (503, 503)
        assert served.exit_code() == 1
    assert "error: The guard has been stuck" in served.errors() and "misbehaving" in served.errors()


def test_a_broken_guard_ends_the_service(tmp_path):
    with serving(tmp_path, NOTICE_SECONDS=2) as served:
        status, answer = served.predict(grey(BREAKS))
        assert (status, served.ask("/health")[0], served.metrics()["healthy"]) == (503, 503, 0)
        assert served.exit_code() == 1
    assert "12.345" in served.errors() and "12.345" not in answer["detail"]


@pytest.mark.slow
def test_a_guard_that_was_only_slow_recovers(tmp_path):
    with serving(tmp_path, "--timeout=1") as served:
        assert status_of(served.occupy()) == 504
        until(lambda: served.ask("/health")[0] == 503)
        served.release()
        until(lambda: served.ask("/health")[0] == 200)
        assert served.predict(grey(9))[0] == 200


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_stuck_guard_for_ever(tmp_path):
    with serving(tmp_path, "--timeout=2", GRACE_SECONDS=2) as served:
        client = served.occupy()
        served.process.terminate()
        assert (status_of(client), served.exit_code()) == (504, 1)


@pytest.mark.slow
def test_a_second_ctrl_c_waits_for_nothing(tmp_path):
    with serving(tmp_path) as served, served.occupy():
        os.kill(served.process.pid, signal.SIGINT)
        with pytest.raises(ConnectionError):
            until(lambda: not served.ask("/health"))
        os.kill(served.process.pid, signal.SIGINT)
        assert served.exit_code() == 130


@pytest.mark.slow
def test_a_frozen_interpreter_is_killed(tmp_path):
    with serving(tmp_path, FROZEN_SECONDS=3) as served, served.begin(grey(FREEZES)):
        assert served.exit_code() == 1
    assert "misbehaving" in served.errors()


@pytest.mark.slow
def test_no_verdict_is_given_that_cannot_be_logged(tmp_path):
    (tmp_path / "log").symlink_to("/dev/full")
    with serving(tmp_path) as served:
        assert (served.predict(grey(9))[0], served.exit_code()) == (503, 1)
    assert "No space left" in served.errors()


@pytest.mark.slow
def test_nothing_outlives_a_killed_service(tmp_path):
    with serving(tmp_path) as served:
        assert served.predict(grey(9))[0] == 200
        tasks = Path(f"/proc/{served.process.pid}/task")
        assert not "".join(path.read_text() for path in tasks.glob("*/children"))
        served.process.kill()
        assert served.exit_code() == -signal.SIGKILL
        socket.create_server(("127.0.0.1", served.port)).close()


@pytest.mark.parametrize(
    "option", ["--port=80", "--batch-size=0", "--max-upload=0", "--max-queue=0", "--timeout=nan"]
)
def test_a_wrong_option_is_refused(option, capsys):
    assert command("serve", VETO, option) == 2
    assert f"{option.partition('=')[0]} must be" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_is_refused(key, monkeypatch, capsys):
    monkeypatch.setenv("LIT_SERVER_API_KEY", key)
    assert command("serve", VETO) == 2 and "set but empty" in capsys.readouterr().err


def test_a_port_in_use_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert command("serve", VETO, "--port", taken.getsockname()[1]) == 2
    assert "in use. Choose another --port" in capsys.readouterr().err
