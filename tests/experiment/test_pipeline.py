"""What a run leaves behind, checked against its own score tables."""

import copy
import html.parser
import math
import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import advjury
from advjury.attacks import Group
from advjury.datamodules import Data
from advjury.detectors import Detector, Fusion, Margin
from advjury.detectors.fusion import Network
from advjury.evaluation.results import result_rows
from advjury.experiment.config.layers import read_experiment
from advjury.support.storage import read_tensors
from advjury.tables import FeatureTable, ScoreTable
from tests.helpers import command, read_csv, smoke

COLUMNS = (
    "suite,cell,detector,auroc,auroc_low,auroc_high,fpr95,positives,negatives,budget,fitted_on,"
    "caught"
)


def scores(run, suite, group):
    return ScoreTable.load(f"{run}/scores/{suite}/{group}/scores.safetensors")


def test_results_follow_from_the_score_tables(smoke_run):
    assert (smoke_run / "results.csv").read_text().splitlines()[0] == COLUMNS
    rows = read_csv(smoke_run / "results.csv")
    assert len(rows) == 3 * 6
    for row in rows:
        table = scores(smoke_run, row["suite"], row["cell"])
        values, fooled = table.values[row["detector"]].numpy(), table.fooled.numpy()
        arms = fooled.shape[1]
        negatives = np.delete(values, range(1, 1 + arms), 1).ravel()
        positives = [
            v[1 : 1 + arms][hit].min() for v, hit in zip(values, fooled, strict=True) if hit.any()
        ]
        truth = [0] * len(negatives) + [1] * len(positives)
        assert float(row["auroc"]) == pytest.approx(
            roc_auc_score(truth, [*negatives, *positives]), abs=1e-6
        )
        assert float(row["auroc_low"]) <= float(row["auroc"]) <= float(row["auroc_high"])
        assert (int(row["positives"]), int(row["negatives"])) == (len(positives), len(negatives))
    dss = {row["cell"]: row for row in rows if row["detector"] == "dss"}
    assert min(float(row["auroc"]) for row in dss.values()) > 0.85
    assert dss["fgsm"]["fitted_on"] == "this attack (fgsm Linf 0.3)"
    assert dss["l2-2"]["fitted_on"] == "other attacks (pgd Linf 0.2)"


def test_each_protocol_takes_its_own_images(smoke_run):
    mead, dss = scores(smoke_run, "mead", "l2-2"), scores(smoke_run, "dss", "fgsm")
    assert len(mead.ids) == 50 and not mead.correct.all()
    assert torch.equal(dss.ids, mead.ids[mead.correct])
    for split in ("fit", "calibration"):
        used = FeatureTable.load(smoke_run / "features" / split / "linf/features.safetensors").ids
        assert not torch.isin(used, mead.ids).any()
        assert not torch.isin(used, Data(**read_experiment("smoke")["data"])["train"].ids).any()


def test_agree_is_taken_for_each_variant_before_the_minimum(smoke_run):
    values = scores(smoke_run, "mead", "linf-0.2").values
    members = torch.stack([v for name, v in values.items() if name.startswith("shallow")], -1)
    torch.testing.assert_close(values["agree"].sigmoid(), advjury.agree(members.sigmoid()))


def test_dss_protocol_equals_scikit_learns_cross_validation(smoke_run):
    table = FeatureTable.load(smoke_run / "features/suites/dss/fgsm/features.safetensors")
    table = table.rows(table.correct)
    features, found = (
        table.values["dss"].double().numpy(),
        scores(smoke_run, "dss", "fgsm").values["dss"],
    )
    counts = torch.cat([table.correct[:, None], table.fooled, table.harmless], 1).numpy()
    labels = np.broadcast_to([0, 1, 0], counts.shape)
    for fold in range(5):
        held = np.arange(len(features)) % 5 == fold
        rest = counts & ~held[:, None]
        model = make_pipeline(
            StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-9)
        )
        expected = model.fit(features[rest], labels[rest]).decision_function(
            np.vstack(features[held])
        )
        np.testing.assert_allclose(found[held].flatten(), expected, atol=1e-3)


def test_no_positives_is_nan_in_the_results(smoke_run):
    table = scores(smoke_run, "dss", "fgsm")
    table.fooled[:] = False
    for row in result_rows(table):
        assert all(math.isnan(row[name]) for name in ("auroc", "auroc_low", "auroc_high", "fpr95"))


def test_the_report_is_made_again_from_the_score_tables(smoke_run, smoke_copy):
    (smoke_copy / "report.html").unlink()
    assert command("report", smoke_copy) == 0
    assert (smoke_copy / "report.html").read_bytes() == (smoke_run / "report.html").read_bytes()
    assert command("report", smoke_copy.parent) == 2


def test_users_names_stay_text(smoke_copy, capsys):
    name = "=1+<b>[red]$\\x$"
    settings = read_experiment("smoke")
    settings["suites"] = {name: {"groups": {f"../{name}": "fgsm"}, "images": 10}}
    settings["detectors"][name] = "margin"
    advjury.run(settings, out=smoke_copy, trainer={"accelerator": "cpu"})
    assert {row["suite"] for row in read_csv(smoke_copy / "results.csv")} == {f"'{name}"}
    assert name in capsys.readouterr().out
    assert [path.name for path in smoke_copy.parent.iterdir()] == ["run"]

    texts, sources = [], []
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, attributes: sources.extend(
        v for k, v in attributes if k == "src"
    )
    parser.feed((smoke_copy / "report.html").read_text())
    assert name in texts and f"../{name}" in texts
    assert sources and all(source.startswith("data:image/png") for source in sources)


def test_cached_attacks_serve_a_new_detector(smoke_run, smoke_copy, tmp_path, monkeypatch):
    cache = f"cache_attacks={tmp_path / 'cache'}"
    assert command(*smoke(smoke_copy, cache, "detectors.mahalanobis=")) == 0
    next((tmp_path / "cache").glob("*/*")).write_bytes(b"damaged")
    runs, original = [], Group.attack

    def counting(self, classifier, batch, noise=False, known=None):
        if known is not None:  # not the shallow detectors' training
            runs.extend(self.arms.keys() - known.keys())
        return original(self, classifier, batch, noise, known)

    monkeypatch.setattr(Group, "attack", counting)
    assert command(*smoke(smoke_copy, cache, "detectors.nss=")) == 0
    assert len(runs) == 1
    rows = [row for row in read_csv(smoke_copy / "results.csv") if row["detector"] != "nss"]
    assert rows == read_csv(smoke_run / "results.csv")

    runs.clear()
    assert command(*smoke(smoke_copy, cache, "classifier.lr=3e-3", "suites.mead=false")) == 0
    assert len(runs) == 4 + 2 + 3  # every batch of the fit, calibration and test splits


def test_studies_leave_out_what_they_say(smoke_copy):
    changes = [
        "detectors=[margin,nss,fusion,agree-all,mean-all]",
        "detectors.fusion={members: [margin, nss], head: logistic}",
        "fitting.groups.l2={attack: pgd, norm: 2, eps: 2, steps: 3}",
        "suites.mead.leave_families_out=true",
        "suites.dss.groups.pgd=pgd",
        "suites.dss.transfer_from=fgsm",
    ]
    assert command(*smoke(smoke_copy, *changes)) == 0
    unseen = scores(smoke_copy, "mead-unseen", "l2-2")
    assert unseen.detectors["fusion"]["fitted_on"] == "other attacks (pgd Linf 0.2)"
    assert scores(smoke_copy, "mead", "l2-2").detectors["fusion"]["fitted_on"].startswith("this")
    assert unseen.detectors["margin"]["fitted_on"] == "no attack"
    transferred = scores(smoke_copy, "dss-from-fgsm", "pgd")
    assert transferred.detectors["nss"]["fitted_on"] == "related attacks (fgsm Linf 0.3)"
    # The same heads score the same clean images.
    original = scores(smoke_copy, "dss", "fgsm").values["fusion"]
    torch.testing.assert_close(transferred.values["fusion"][:, 0], original[:, 0])

    # A head that was only ever given the other family is the oracle.
    changes.append("detectors.fusion.fit_on=linf")
    assert command(*smoke(smoke_copy, *changes)) == 2  # nothing would be left to fit on
    assert command(*smoke(smoke_copy, *changes, "suites.mead.leave_families_out=false")) == 0
    torch.testing.assert_close(
        scores(smoke_copy, "mead", "l2-2").values["fusion"], unseen.values["fusion"]
    )

    table = scores(smoke_copy, "mead", "l2-2")
    calibrated = [
        table.values[name] * table.detectors[name]["calibration"][0]
        + table.detectors[name]["calibration"][1]
        for name in table.detectors["agree-all"]["members"]
    ]
    torch.testing.assert_close(
        advjury.agree_log_odds(torch.stack(calibrated, -1)), table.values["agree-all"]
    )


def roughness(images):
    return images.diff(dim=3).abs().mean((1, 2, 3))


class Smoothness(Detector):
    def extract(self, seen):
        return -roughness(seen.images)[:, None]


def test_a_detector_below_chance_is_not_flipped_and_draws_a_warning_where_that_is_a_fault(
    smoke_copy, capsys, monkeypatch
):
    members = {way: {"detector": roughness, "direction": way} for way in ("higher", "lower")}
    members |= {"subclass": Smoothness(), "member": Margin(), "decider": Margin()}
    monkeypatch.setattr(Margin, "extract", Smoothness.extract)
    changes = {"detectors": members, "suites": {"dss": False}, "guard": {"detector": "decider"}}
    rows = advjury.run("smoke", out=smoke_copy, **changes)
    warned = dict(re.findall(r"(\S+) is below chance(.*)", capsys.readouterr().out))
    assert warned.keys() == {"lower", "subclass", "decider"}
    assert "reverse its `direction`" in warned["lower"] and "negate" in warned["subclass"]
    assert "`guard.detector`" in warned["decider"]
    aurocs = {row["detector"]: row["auroc"] for row in rows if row["cell"] == "linf-0.2"}
    assert aurocs["higher"] > 0.8 and aurocs["lower"] < 0.2
    assert read_tensors(smoke_copy / "calibration/lower/state.safetensors")[0]["calibration"][0] > 0


def test_the_fusion_network_learns_what_no_line_can(placement):
    device, default = placement
    x = torch.randn(1500, 2, device=device)
    features, labels = torch.stack([(3 * x[:, 0]).exp(), x[:, 1]], 1), x.prod(1) > 0
    head, fresh = Network(32, 30), Network(32, 30).to(device)
    with torch.inference_mode():
        head.fit(features[:1000], labels[:1000])
    fresh.load_state_dict(copy.deepcopy(head.state_dict()))
    with torch.device(default):
        found, alone = fresh(features[1000:]), head(features[1000:1001])
    assert roc_auc_score(labels[1000:].cpu(), found.cpu()) > 0.95
    torch.testing.assert_close(found[:1], alone)


def test_a_fusions_members_share_one_pass():
    passes = []

    def model(x):
        passes.append(len(x))
        return x.flatten(1)[:, :4]

    x = torch.rand(5, 1, 4, 4)
    features = Fusion({"a": Margin(2), "b": Margin(3)}).features(model, x)
    assert passes.count(5) == 1  # beside those that examine the model
    expected = torch.cat([Margin(top).features(model, x) for top in (2, 3)], 1)
    torch.testing.assert_close(features, expected.double())
