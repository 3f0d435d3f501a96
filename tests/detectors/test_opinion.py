"""The second opinion: its head, and its way through a run, a stored guard and an export."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import advjury
from advjury import Guard
from advjury.detectors.opinion import LabelHead
from advjury.errors import InputError
from advjury.experiment.config.detectors import Roster
from advjury.networks.published_encoder import PublishedEncoder
from tests.helpers import command, read_csv

TINY = "test_vit.r160_in1k"


def described(looks_like, labels=None):
    """Features of images of these classes, which lie near one axis each, with the given labels."""
    vectors = F.normalize(F.one_hot(looks_like, 8) + 0.15 * torch.randn(len(looks_like), 8))
    return torch.cat([(looks_like if labels is None else labels)[:, None], vectors], 1).double()


def fitted_head(features):
    (head := LabelHead()).fit(features, torch.zeros(len(features), dtype=torch.bool))
    return head


@pytest.mark.parametrize("classes", [[1, 5], [0, 3, 6]])
def test_the_score_is_the_log_odds_against_the_label(classes):
    labels = torch.tensor(classes).repeat(15)
    train, test = described(labels), described(labels, labels.roll(1))
    oracle = LogisticRegression(max_iter=1000).fit(20 * train[:, 1:].numpy(), labels.numpy())
    columns = [classes.index(label) for label in labels.roll(1).tolist()]
    expected = -logit(oracle.predict_proba(20 * test[:, 1:].numpy())[range(len(test)), columns])
    assert fitted_head(train)(test).tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_class_without_photos_is_not_rejected_even_if_mistakes_bear_its_label():
    labels = torch.arange(3).repeat(20)
    mistakes = described(torch.tensor([0, 1, 2, 0]), torch.full((4,), 7))
    head = fitted_head(torch.cat([described(labels), mistakes]))
    threshold = head(described(labels)).quantile(0.95)
    assert (head(described(torch.tensor([6, 7] * 5))) < threshold).all()
    assert (head(described(labels, labels.roll(1))) > threshold).all()
    assert fitted_head(described(torch.zeros(9).long()))(described(labels)).unique().tolist() == [0]


def test_many_photos_outvote_the_classifiers_mistakes():
    labels = torch.arange(3).repeat(120)
    right, mistakes = described(labels), described(labels[:24], labels[:24].roll(1))
    found = fitted_head(torch.cat([right, mistakes]))(mistakes)
    torch.testing.assert_close(found, fitted_head(right)(mistakes), atol=0.2, rtol=0)


@pytest.mark.parametrize(("shape", "mode"), [((3, 50, 41), "bilinear"), ((3, 9, 12), "bicubic")])
def test_the_encoder_resizes_as_torch_does_and_takes_no_address_for_a_name(shape, mode):
    encoder, x = (
        PublishedEncoder(TINY, 32, shape, 0, False, "bicubic").eval(),
        torch.rand(2, *shape),
    )
    resized = F.interpolate(x, (32, 32), mode=mode, antialias=True)
    torch.testing.assert_close(encoder(x), encoder.model(encoder.normalize(resized)))
    with pytest.raises(InputError, match="timm has no model"):
        PublishedEncoder("local-dir:weights", 32, (3, 50, 41), 0, False)


def test_it_stands_in_for_a_tuned_witness_only_on_few_photos():
    def members(**facts):
        return Roster({"veto": {"members": "attack-free"}}, **facts).aggregates["veto"].members

    assert members(few_photos=True) == ("opinion", "fs", "novelty", "mottle")
    assert members() == members(few_photos=True, opinion=False) == ("witness", "novelty")
    both = {"kind": "veto", "together": ["margin", "opinion"]}
    assert Roster({"margin": None, "opinion": False, "both": both}).listed == ["margin"]
    with pytest.raises(InputError, match="no features that another detector"):
        Roster({"fusion": {"members": ["margin", "opinion"]}})


def run(out, **changes):
    fgsm = {"attack": "fgsm", "eps": 0.2}
    joint = {"attack": "joint", "eps": 0.2, "steps": 2, "targets": 1}
    settings = {
        "data": {"source": "sample", "held_out": 120},
        "classifier": {"images": 640, "epochs": 2, "batch_size": 32, "lr": 4e-3},
        "detectors": {"both": {"kind": "veto", "together": ["margin", "opinion"]}},
        "fitting": {"groups": {"fgsm": fgsm}},
        "guard": {"images": 5},
        "suites": {"known": {"images": 4, "groups": {"g": [fgsm, joint]}}},
        "trainer": {"accelerator": "cpu"},
    }
    return advjury.run(settings | changes, out=out)


@pytest.fixture
def hub(monkeypatch):
    """Random weights stand in for published ones, until the hub goes offline."""
    create, state = timm.create_model, {"online": True}

    def create_model(name, pretrained, **settings):
        if pretrained and not state["online"]:
            raise ConnectionError("no route to the hub")
        torch.manual_seed(int(pretrained))
        return create(name, pretrained=False, **settings)

    monkeypatch.setattr(timm, "create_model", create_model)
    return state


def test_its_guard_is_attacked_stored_and_exported_without_a_network(hub, tmp_path):
    opinion = {"architecture": f"timm/{TINY}", "size": 32}
    run(tmp_path / "run", opinion=opinion, guard={"detector": "both", "images": 5})
    assert "both" in {row["detector"] for row in read_csv(tmp_path / "run/adaptive.csv")}
    hub["online"] = False
    guard, x = Guard.load(tmp_path / "run"), torch.rand(3, 1, 28, 28)
    stored = advjury.tables.ScoreTable.load(tmp_path / "run/scores/known/g/scores.safetensors")
    scores = guard(stored.examples[:, 0] / 255).score  # of some of the table's images
    assert ((scores[:, None] - stored.values["both"][:, 0]).abs().amin(1) < 1e-3).all()
    assert command("export", tmp_path / "run", tmp_path / "guard.pt2") == 0
    exported = torch.export.load(tmp_path / "guard.pt2").module()(x)
    torch.testing.assert_close(exported[1], guard(x).score, atol=1e-3, rtol=1e-3)


def test_offline_a_run_says_so_in_one_line_and_goes_on(hub, tmp_path, capsys):
    hub["online"] = False
    detectors = {"margin": None, "both": {"kind": "veto", "together": ["margin", "opinion"]}}
    run(tmp_path / "run", detectors=detectors, suites=False)
    assert capsys.readouterr().out.count("goes on without a second opinion") == 1
    assert json.loads((tmp_path / "run/guard/guard.json").read_text())["detector"] == "margin"
    with pytest.raises(InputError, match="both needs the second opinion"):
        run(tmp_path / "named", detectors=detectors, guard={"detector": "both"})
