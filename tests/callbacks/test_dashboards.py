"""The real W&B client, offline or with a stand-in server on loopback, and TensorBoard."""

import hashlib
import json
import re
import shlex
import signal
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import advjury
from advjury.experiment import loggers
from advjury.lightning_modules.base import Module
from advjury.networks import build_network
from tests.helpers import command, free_port, read_csv, signal_at, smoke
from tests.wandb_server import WandbServer

SMALL = ["suites.mead.only=[l2-2]", "suites.dss=false"]
FIT = ["fit", "--config", "classifier", "--logger", "wandb", "--trainer.max_steps", 1]


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("WANDB_API_KEY", "NETRC", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield
    wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log: 32 KiB blocks of fragments, each under a 7-byte header."""
    content, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if -place % 32768 < 7:
            place += -place % 32768
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pending += content[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(pending)
            pending = b""


def offline_runs(out):
    runs = []
    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        stored = list(records(path))
        run = next(record.run for record in stored if record.HasField("run"))
        history = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in stored
            if r.HasField("history")
        ]
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        keys = {key for row in history for key in row if not key.startswith("_")}
        runs.append(SimpleNamespace(run=run, history=history, config=config, keys=keys, path=path))
    return runs


def test_wandb_and_tensorboard_show_the_whole_run(tmp_path, monkeypatch, capsys):
    out = tmp_path / "w"
    with monkeypatch.context() as patch:
        stop = signal_at(Module, "on_train_batch_start", 25, signal.SIGTERM)
        patch.setattr(Module, "on_train_batch_start", stop)
        assert command(*smoke(out, *SMALL), "--logger", "wandb") == 143
    assert command(*smoke(out, *SMALL), "--logger", "wandb") == 0
    assert "wandb sync" in capsys.readouterr().out

    runs = offline_runs(out)
    first, resumed = (logged for logged in runs if logged.run.job_type == "classifier")
    stages = {logged.run.job_type: logged for logged in runs}
    assert stages.keys() == {"classifier", "shallow", "inpainter", "evaluation"}
    assert len({logged.run.run_group for logged in runs}) == 1
    assert (
        first.run.run_id == resumed.run.run_id and len({logged.run.run_id for logged in runs}) == 4
    )
    assert min(row["trainer/global_step"] for row in resumed.history) >= 25
    assert (
        first.config["detectors"]["dss"] | {"loops": 2, "ratio": 0.03}
        == first.config["detectors"]["dss"]
    )

    assert {"train/loss", "train/lr", "train/images_per_second", "val/accuracy"} <= resumed.keys
    assert {"val/training/attack_success", "val/training/agree/auroc"} <= stages["shallow"].keys
    assert "restorations" in stages["inpainter"].keys
    evaluation = stages["evaluation"]
    shown = {f"mead/l2-2/{name}" for name in ("roc", "scores", "examples", "success/pgd-fr")}
    assert shown | {"results"} <= evaluation.keys
    logged = {key: value for row in evaluation.history for key, value in row.items()}
    results = read_csv(out / "results.csv")
    for row in results:
        for metric in ("auroc", "fpr95"):
            assert logged[f"mead/l2-2/{row['detector']}/{metric}"] == float(row[metric])
    (table,) = evaluation.path.parent.glob("files/media/table/results*")
    assert [row[2] for row in json.loads(table.read_text())["data"]] == [
        r["detector"] for r in results
    ]

    assert command(*smoke(tmp_path / "t", *SMALL), "--logger", "tensorboard") == 0
    for name, stage in stages.items():
        events = EventAccumulator(str(tmp_path / "t" / name / "tensorboard")).Reload()
        tags = {*events.Tags()["scalars"], *events.Tags()["images"]}
        assert tags == stage.keys - {"trainer/global_step", "results"}
        columns = read_csv(tmp_path / "t" / name / "metrics.csv")[0].keys()
        assert columns - {"step"} == set(events.Tags()["scalars"])


class StandIn(BaseHTTPRequestHandler):
    """Answers as W&B's server does when it is asked whose key this is."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        viewer = {"id": "1", "entity": "e", "username": "u", "flags": "{}", "teams": {"edges": []}}
        body = json.dumps({"data": {"viewer": viewer}}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("key", "status", "reason"),
    [
        (None, None, "no API key"),
        ("k" * 40, None, "cannot be reached"),
        ("k" * 40, 401, "HTTP status 401"),
        ("k" * 40, 200, "refused the run (permission denied)"),
    ],
)
def test_wandb_goes_offline_and_says_how_to_sync(
    key, status, reason, server, tmp_path, monkeypatch, capsys
):
    """The client's settings say online here, but the real one is only ever started offline."""
    server.status = status
    host = f"127.0.0.1:{server.server_port if status else free_port()}"
    monkeypatch.setenv("WANDB_BASE_URL", f"http://{host}")
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "10" if status else "1")
    wandb.teardown()  # so that it reads the environment again
    real = wandb.setup().settings
    assert real.base_url == f"http://{host}"
    real.x_cli_only_mode = True  # as in `wandb login`, which checks a key although runs are offline
    settings = SimpleNamespace(mode="online")
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=settings))
    real_init = wandb.init

    def init(**arguments):
        if arguments["mode"] != "offline":
            assert status == 200
            raise wandb.errors.CommError("permission denied")
        return real_init(**arguments)

    monkeypatch.setattr(wandb, "init", init)
    if key:
        (tmp_path / ".netrc").write_text(f"machine {host} login user password {key}")
        (tmp_path / ".netrc").chmod(0o600)
    assert command(*FIT, "--out", tmp_path / "run") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert reason in output and "wandb sync" in output
    assert offline_runs(tmp_path / "run")[0].config["model"]["shift"] == 2


@pytest.fixture
def online(monkeypatch):
    """The real client, online, and knowing no other address than the stand-in's."""
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
        monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
        wandb.teardown()
        assert wandb.setup().settings.base_url == server.url
        yield server
        wandb.teardown()
        server.shutdown()


def fit_until(epochs, out):
    """Two steps an epoch, going on from the folder's checkpoint."""
    last = out / "fit/last.ckpt"
    arguments = [*FIT[:-2], "--out", out, "--trainer.max_epochs", epochs]
    arguments += ["--trainer.limit_train_batches=2", "--trainer.limit_val_batches=1"]
    assert command(*arguments, *(["--ckpt_path", last] if last.exists() else [])) == 0


def sync(*folders, cwd):
    words = [sys.executable, "-m", "wandb", "sync", *folders]
    subprocess.run(words, check=True, timeout=90, cwd=cwd)  # it writes logs there


@pytest.mark.parametrize("status", [410, pytest.param(409, marks=pytest.mark.slow)])
def test_online_a_run_goes_on_until_it_is_deleted(status, online, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loggers, "_PATIENCE", 10)  # the client retries a 409 for that long
    fit_until(1, tmp_path)
    fit_until(2, tmp_path)
    (first,) = online.runs
    assert online.steps(first) == [1, 3]
    assert json.loads(online.runs[first]["config"])["trainer"]["value"]["max_epochs"] == 2

    online.deleted[first] = status
    fit_until(3, tmp_path)
    fit_until(4, tmp_path)
    (second,) = online.runs.keys() - {first}
    assert online.steps(second) == [5, 7]
    output = capsys.readouterr().out
    assert output.count("was deleted") == 1 and "wandb sync" not in output


@pytest.mark.slow
def test_the_printed_command_uploads_what_was_abandoned(online, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loggers, "_PATIENCE", 5)
    online.upload_status = 503
    fit_until(1, tmp_path / "a run")
    (run,) = online.runs
    assert online.steps(run) == []
    online.upload_status = 200
    sync(*shlex.split(re.search("`wandb sync (.*)`", capsys.readouterr().out)[1]), cwd=tmp_path)
    assert online.steps(run) == [1]


def test_uploads_that_the_server_rejects_are_reported(online, tmp_path, capfd):
    online.upload_status = 400
    fit_until(1, tmp_path)
    assert "wandb sync" in "".join(capfd.readouterr())


@pytest.mark.slow
def test_syncing_a_resumed_offline_run_keeps_both_parts(online, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        for epochs in (1, 2):
            wandb.teardown()
            fit_until(epochs, tmp_path)
    assert not online.runs
    sync(*sorted(tmp_path.glob("wandb/offline-run-*")), cwd=tmp_path)
    (run,) = online.runs
    assert online.steps(run) == [1, 3]


def test_the_signature_of_an_address_reaches_neither_wandb_nor_the_run_folder(tmp_path):
    torch.save(build_network("lenet", (1, 28, 28), 10).state_dict(), tmp_path / "net.pt")
    checksum = hashlib.sha256((tmp_path / "net.pt").read_bytes()).hexdigest()
    address = f"http://127.0.0.1:{free_port()}/net.pt?signature=hush#sha256={checksum}"
    model = {"architecture": "lenet", "checkpoint": address, "min_accuracy": 0}
    settings = {
        "data": {"source": "sample", "held_out": 40, "fit": 1, "calibration": 20, "reference": 0},
        "classifier": model | {"train": True, "epochs": 1, "images": 20},
        "detectors": ["margin"],
        "fitting": False,
        "suites": {"s": {"images": 2, "surrogate": model, "groups": {"g": "fgsm"}}},
        "trainer": {"accelerator": "cpu"},
    }
    advjury.run(settings, out=(out := tmp_path / "run"), data_dir=tmp_path, logger="wandb")
    logged, _ = offline_runs(out)
    assert logged.config["classifier"]["checkpoint"] == address.replace("?signature=hush", "")
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {logged.path, out / "run.json", out / "classifier/stage.json"} <= set(files)
    assert not [path for path in files if b"=hush" in path.read_bytes()]
    assert checksum in (out / "report.html").read_text(encoding="utf-8")
