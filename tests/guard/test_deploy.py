"""Guards that are calibrated, saved again and exported."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from advjury import Guard
from advjury.errors import InputError
from advjury.guard import export as exporting
from advjury.guard import export_graph
from tests.helpers import ROOT, command

V1, V2 = (ROOT / "tests/release" / name for name in ("v1", "v2"))
CHEAP, VETO = V1 / "guards/logistic", V2 / "finished/guard"


@pytest.fixture(scope="module")
def traffic():
    """Darker than the images that the guards were calibrated on."""
    with np.load(V1 / "bands.npz") as file:
        pixels = file["images"]
    x = torch.from_numpy(pixels.reshape(*pixels.shape[:3], -1)).permute(0, 3, 1, 2)
    return (x * 0.7).round() / 255


@pytest.fixture
def user_code(monkeypatch):
    monkeypatch.syspath_prepend(V1)
    monkeypatch.delitem(sys.modules, "own", raising=False)
    code = import_module("own")
    members = {"rough": code.roughness, "steps": code.Steps, "eps": code.Noise}
    return {"model": code.Net, "members": members | {"forest": IsolationForest}}


def files_of(x, folder):
    folder.mkdir()
    for number, image in enumerate((x * 255).round().byte().permute(0, 2, 3, 1).numpy()):
        Image.fromarray(image.squeeze()).save(folder / f"{number:03}.png")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_calibrate_writes_a_new_guard_at_the_traffics_quantile(traffic, tmp_path, capsys):
    old = Path(shutil.copytree(CHEAP, tmp_path / "old"))
    x, new = traffic[:99], tmp_path / "new"
    arguments = ["calibrate", old, files_of(x, tmp_path / "clean"), "--false-alarm-rate", "2%"]
    assert command(*arguments, "--out", new) == 0
    before, after = Guard.load(old), Guard.load(new)
    scores, said = before(x).score, capsys.readouterr().out
    assert after.threshold == pytest.approx(float(scores.sort().values[97]), abs=1e-4)
    assert (after.false_alarm_rate, after.measured, contents(old)) == (0.02, [], contents(CHEAP))
    assert f"rejects {int(before(x).rejected.sum())} of these 99" in said
    is_new = [0] * len(before.natural_scores) + [1] * 99
    auroc = roc_auc_score(is_new, torch.cat([before.natural_scores, scores]))
    assert f"AUROC {100 * auroc:.1f}" in said
    assert command(*arguments, "--out", old) == 2 and contents(old) == contents(CHEAP)
    assert command(*arguments[:-1], "0.1%", "--out", tmp_path / "few") == 2
    assert "999 or more" in capsys.readouterr().err and not (tmp_path / "few").exists()


def test_a_veto_shares_its_false_alarms_out_anew(traffic, tmp_path):
    guard = Guard.load(VETO)
    guard.calibrate(zip(traffic.split(64), torch.zeros(len(traffic)).split(64), strict=True), 0.3)
    guard.save(tmp_path / "guard")
    guard.save(tmp_path / "guard")
    verdict = Guard.load(tmp_path / "guard")(traffic)
    assert verdict.rejected.float().mean() == pytest.approx(0.3, abs=0.02)
    rates = torch.stack(list(verdict.objected.values())).double().mean(1)
    shares = list(guard.jury.aggregates["veto"].shares)
    assert (rates / rates.sum()).tolist() == pytest.approx(shares, abs=0.12)
    assert [path.name for path in tmp_path.iterdir()] == ["guard"]


def test_a_failed_calibration_or_save_changes_nothing(traffic, tmp_path):
    guard = Guard.load(VETO)
    before = guard(traffic[:5]).score, guard.threshold
    for bad, cause in ((traffic[:5], "19 or more"), (traffic / 0, "not finite"), ([], "no images")):
        with pytest.raises(InputError, match=cause):
            guard.calibrate(bad)
    assert torch.equal(guard(traffic[:5]).score, before[0]) and guard.threshold == before[1]
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="overwritten"):
        guard.save(tmp_path)


@pytest.mark.parametrize("name", ["agree-all", "own-mean-all"])
def test_a_guard_of_format_1_is_saved_again(name, traffic, user_code, tmp_path):
    code = user_code if "own" in name else {}
    guard = Guard.load(V1 / "guards" / name, **code)
    guard.save(tmp_path / "again")
    again = Guard.load(tmp_path / "again", **code)
    assert torch.equal(again(traffic[:6]).score, guard(traffic[:6]).score)
    assert (again.threshold, again.measured) == (guard.threshold, guard.measured)


def test_a_guard_at_another_rate_is_saved_into_the_working_folder(traffic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Guard.load(CHEAP, false_alarm_rate=0.3).save(".")
    guard = Guard.load(".")
    assert (guard.false_alarm_rate, guard.measured) == (0.3, [])
    assert guard.calibrate((traffic[:20], torch.zeros(20))).count == 20


def test_the_confidence_is_the_labels_probability(traffic):
    guard, x = Guard.load(CHEAP), traffic[:4].clone()
    expected = guard.classifier(x).softmax(1).amax(1)
    x[0], expected[0] = torch.nan, 0
    torch.testing.assert_close(guard(x).confidence, expected)


def run_file(path, x):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(x)
    return map(
        torch.from_numpy, onnxruntime.InferenceSession(path).run(None, {"images": x.numpy()})
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("folder", "suffix"),
    [
        (VETO, ".onnx"),
        (CHEAP, ".pt2"),
        slow(VETO, ".pt2"),
        slow(CHEAP, ".onnx"),
        slow(V1 / "guards/agree", ".onnx"),
        slow(V1 / "guards/agree-all", ".pt2"),
        slow(V1 / "finished/guard", ".pt2"),
        slow(V1 / "guards/mean-all", ".onnx"),
    ],
)
def test_an_export_gives_the_guards_verdicts(folder, suffix, traffic, tmp_path, capsys):
    path, guard = tmp_path / f"guard{suffix}", Guard.load(folder)
    assert command("export", folder, path) == 0
    assert "in [0, 1] and not normalised" in capsys.readouterr().out
    flat = torch.tensor([0, 0.2, 1])[:, None, None, None].expand_as(traffic[:3])
    x = torch.cat([traffic[:30] / 0.7, torch.rand_like(flat), flat]).clamp(0, 1).contiguous()
    expected = guard(x)
    assert 0 < expected.rejected.sum() < len(x)
    label, score, rejected = run_file(
        path, torch.cat([x, x[:1] * 255]).to(memory_format=torch.channels_last)
    )
    assert (label[-1], score[-1], rejected[-1]) == (-1, torch.inf, True)
    assert torch.equal(label[:-1], expected.label) and torch.equal(rejected[:-1], expected.rejected)
    torch.testing.assert_close(score[:-1], expected.score, rtol=5e-3, atol=5e-3)
    assert torch.equal(guard(x).score, expected.score), "tracing must leave nothing behind"
    assert str(ROOT).encode() not in path.read_bytes()


@pytest.mark.slow
def test_a_pt2_file_runs_without_advjury(tmp_path):
    assert command("export", VETO, tmp_path / "guard.pt2") == 0
    guard = Guard.load(VETO)
    code = (
        "import sys, torch; sys.modules['advjury'] = None; about = {'advjury.json': ''}; "
        "run = torch.export.load('guard.pt2', extra_files=about).module(); "
        f"print(float(run(torch.full((1, *{guard.shape}), 0.4))[1])); print(about['advjury.json'])"
    )
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    score, about = found.splitlines()
    assert float(score) == pytest.approx(float(guard(torch.full((1, *guard.shape), 0.4)).score))
    assert json.loads(about)["threshold"] == guard.threshold


@pytest.mark.slow
def test_what_cannot_be_exported_is_named(user_code, tmp_path):
    with pytest.raises(InputError, match=r"cannot hold the detector 'dss'.*Export to \.pt2"):
        exporting.export(Guard.load(V1 / "finished/guard"), tmp_path / "guard.onnx")
    with pytest.raises(InputError, match=r"cannot hold the detector 'forest'.*advjury serve"):
        exporting.export(
            Guard.load(V1 / "guards/own-mean-all", **user_code), tmp_path / "guard.pt2"
        )
    assert not list(tmp_path.iterdir())


def test_the_operators_that_stand_in_for_torchs_give_its_values():
    aten, generator = torch.ops.aten, torch.Generator().manual_seed(0)
    x = torch.randn(4, 9, generator=generator, dtype=torch.float64) * torch.logspace(-3, 3, 9)
    counts = (x > 0) * x.abs()
    cases = {
        aten.asinh.default: (x,),
        aten.log_sigmoid_forward.default: (x,),
        aten.kthvalue.default: (x, 5),
        aten.logsumexp.default: (x, [1]),
        aten.xlogy.Tensor: (counts, counts / counts.sum()),
        aten.hardshrink.default: (x, 0.1),
        aten.searchsorted.Tensor: (x[0].sort().values, x),
    }
    assert cases.keys() == export_graph._PORTABLE.keys()
    for operator, given in cases.items():
        torch.testing.assert_close(export_graph._PORTABLE[operator](*given), operator(*given))


def test_an_export_that_differs_is_not_written(tmp_path, monkeypatch):
    def shifted(work, *settings):
        return b"", lambda x: (work(x)[0], work(x)[1] * 1.1, work(x)[2])

    monkeypatch.setitem(exporting._FORMATS, ".pt2", shifted)
    with pytest.raises(InputError, match="differs from the guard"):
        exporting.export(Guard.load(CHEAP), tmp_path / "guard.pt2")
    assert command("export", CHEAP, tmp_path / "guard.pth") == 2 and not list(tmp_path.iterdir())
