"""The real W&B client, always offline, and TensorBoard. Both are read back from their files."""

import json
import signal
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from advjury.lightning_modules.base import Module
from tests.helpers import command, free_port, read_csv, signal_at, smoke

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
    first, resumed = (own for own in runs if own.run.job_type == "classifier")
    stages = {own.run.job_type: own for own in runs}
    assert stages.keys() == {"classifier", "shallow", "inpainter", "evaluation"}
    assert len({own.run.run_group for own in runs}) == 1
    assert first.run.run_id == resumed.run.run_id and len({own.run.run_id for own in runs}) == 4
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
