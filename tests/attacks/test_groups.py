"""Groups, and the arms that come from outside: callables and files."""

import dataclasses
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from advjury import Classifier
from advjury.attacks import BIM, FGSM, PGD, Custom, DeepFool, FromFile, Group, load_suite, norms
from advjury.attacks.engine.running import Outcome
from advjury.attacks.engine.shared_search import SharedSearches
from advjury.errors import InputError
from advjury.support.chunks import Chunks
from tests.attacks.models import batch_for, small_cnn


@pytest.fixture
def classifier():
    return Classifier(small_cnn())


def test_stacked_arms_equal_single_runs(placement, monkeypatch):
    device, default = placement
    arms = [
        PGD(eps=0.1, steps=3, loss="gini"),
        FGSM(eps=0.05, loss="kl"),
        DeepFool(),
        BIM(eps=0.2, steps=5, loss="fr"),
        PGD(norm="2", eps=1, steps=2),
        PGD(steps=0),
    ]
    classifier = Classifier(small_cnn().double())
    batch = batch_for(classifier, 5)
    batch = dataclasses.replace(batch, images=batch.images.double()).to(device)
    classifier.to(device)
    monkeypatch.setattr(Classifier, "pass_size", lambda self, x: 4)  # cuts across arms
    with torch.device(default), torch.inference_mode():
        attacked = Group("g", dict(zip("abcdef", arms, strict=True))).attack(
            classifier, batch, True
        )
    for index, arm in enumerate(arms):
        alone = arm(classifier, batch.images, batch.labels)
        torch.testing.assert_close(attacked.variants[:, index], alone)
        assert torch.equal(attacked.fooled[:, index], classifier(alone).argmax(1) != batch.labels)
        sizes = (norms.size(v - batch.images, arm.norm) for v in (attacked.noisy[:, index], alone))
        torch.testing.assert_close(*sizes, rtol=0.25, atol=0)


def test_groups_that_share_searches_take_fewer_passes_to_the_same_images():
    model, sizes = small_cnn().double().eval(), []
    classifier = Classifier(lambda x: sizes.append(len(x) * x.requires_grad) or model(x))
    batch = batch_for(small_cnn())
    batch.images = batch.images.double()
    groups = [
        Group(str(eps), {loss: PGD(eps=eps, steps=2, loss=loss) for loss in ("ace", "kl")})
        for eps in (0.01, 0.02, 0.03)
    ]
    classifier.check(batch.images)
    sizes.clear()
    alone = [group.attack(classifier, batch).variants for group in groups]
    assert [size for size in sizes if size] == [8] * 6
    for first in (0, 1):  # as after a resume
        shared = SharedSearches((group.arms.values() for group in groups), room=5)
        sizes.clear()
        for group, expected in list(zip(groups, alone, strict=True))[first:]:
            found = dataclasses.replace(group, _shared=shared).attack(classifier, batch)
            torch.testing.assert_close(found.variants, expected)
        assert [size for size in sizes if size] == [16, 16, 8, 8]


def test_known_arms_do_not_run(classifier):
    batch = batch_for(classifier)
    known = {"a": Outcome(1 - batch.images, torch.ones(4, dtype=torch.bool))}
    attacked = Group("g", {"a": lambda *_: 1 / 0, "b": FGSM()}).attack(
        classifier, batch, known=known
    )
    assert torch.equal(attacked.variants[:, 0], 1 - batch.images)
    assert attacked.stalled.tolist() == [[True, False]] * 4


def test_quantizing_rechecks_success(classifier):
    batch = batch_for(classifier, 16)
    arms = {"tight": DeepFool(overshoot=0), "wide": PGD(eps=0.1)}
    plain, rounded = Group("g", arms), Group("g", arms, quantize=True)
    before, after = (group.attack(classifier, batch, noise=True) for group in (plain, rounded))
    for images in (after.variants, after.noisy):
        assert torch.equal(images, (images * 255).round() / 255)
    assert (after.variants[:, 1] - batch.images).abs().max() <= 0.1
    merely_rounded = (
        classifier((before.variants[:, 0] * 255).round() / 255).argmax(1) != batch.labels
    )
    assert before.fooled[:, 0].all() and after.fooled[:, 0].all() and not merely_rounded.all()
    assert plain.describe() != rounded.describe() and rounded.seeded(1).quantize


def test_chunks_halve_until_the_work_fits_and_pass_other_errors_on():
    def work(rows, limit=3, text="DefaultCPUAllocator: can't allocate memory"):
        if rows.stop - rows.start > limit:
            raise RuntimeError(text)
        return (torch.arange(20)[rows],)

    assert Chunks(16).map(work, 20)[0].tolist() == list(range(20))
    with pytest.raises(RuntimeError, match="allocate"):
        Chunks(16).map(lambda rows: work(rows, limit=0), 20)
    with pytest.raises(RuntimeError, match="shapes"):
        Chunks(16).map(lambda rows: work(rows, text="shapes differ"), 20)


def vandal(model, x, y):
    for parameter in model.parameters():
        parameter.zero_()
    return x.add_(0.01 * (torch.rand_like(x) + np.random.rand() + random.random()))


def test_a_callable_is_seeded_and_can_damage_nothing(classifier):
    batch, group = batch_for(classifier), Group("g", {"vandal": vandal})

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, random.getstate(), classifier.fingerprint(), batch.images.tolist()

    before = state()
    first = group.attack(classifier, batch).variants
    assert state() == before
    np.random.seed(1), random.seed(1), torch.manual_seed(1)
    assert torch.equal(group.attack(classifier, batch).variants, first)
    assert not torch.equal(group.seeded(1).attack(classifier, batch).variants, first)


def shift(model, x, y, by=0.0):
    return x + by


class Shifter:
    def __init__(self, by):
        self.by = by

    def __call__(self, model, x, y):
        return x + self.by


class HoldsModel:
    """Shaped like the classes of torchattacks."""

    def __init__(self, model, by):
        self.device, self.by = next(model.parameters()).device, by

    def __call__(self, inputs, labels=None, *args, **kwargs):
        return inputs + self.by


@pytest.mark.parametrize(
    "entry",
    [
        *(
            {"attack": f"{__name__}.{name}", "init_args": {"by": "8/255"}}
            for name in ("shift", "Shifter", "HoldsModel")
        ),
        {"attack": shift, "init_args": {"by": 1}, "norm": "inf", "eps": "8/255"},
        Shifter(8 / 255),
        HoldsModel(small_cnn(), 8 / 255),
    ],
)
def test_every_form_of_callable_is_an_arm(classifier, entry):
    batch, (group,) = batch_for(classifier), load_suite({"groups": {"g": entry}}).groups
    found = group.attack(classifier, batch).variants[:, 0]
    torch.testing.assert_close(found, (batch.images + 8 / 255).clamp(max=1))
    assert "0x" not in json.dumps(group.describe())


def test_a_callables_description_follows_its_code_and_settings():
    def closure(by):
        return lambda model, x, y: x + by

    def described(*functions):
        return {json.dumps(Custom(function=function).describe()) for function in functions}

    different = (
        closure(1),
        closure(2),
        Shifter(1),
        Shifter(2),
        lambda m, x, y: x,
        lambda m, x, y: -x,
    )
    assert len(described(*different)) == 6
    assert len(described(closure(1), closure(1), Shifter(1), Shifter(1))) == 2


def test_an_installed_attack_is_described_by_the_settings_that_it_encloses():
    def installed(by):
        def attack(model, x, y):
            return x + by

        attack.__module__ = "torch"
        return Custom(function=attack).describe()

    assert installed(1) == installed(1) != installed(2)


def test_a_callables_description_follows_its_helpers_and_not_the_process(tmp_path):
    code = (
        "def step(x, kind): return x + %s * (kind in {'a', 'b', 'c'})\n"
        "def attack(model, x, y, kinds): return step(x, min(kinds))"
    )
    settings = {"function": f"{tmp_path}/mine.py:attack", "init_args": {"kinds": {"a", "b", "c"}}}
    (tmp_path / "mine.py").write_text(code % 0.1)
    first = Custom(**settings).describe()
    script = f"from advjury.attacks import Custom; print(Custom(**{settings}).describe())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{first}\n"
    (tmp_path / "mine.py").write_text(code % 0.2)
    assert Custom(**settings).describe() != first


def test_bad_callables_are_explained(classifier):
    batch = batch_for(classifier)
    with pytest.raises(InputError, match="Cannot import"):
        Custom(function=f"{__name__}.absent")
    with pytest.raises(InputError, match="init_args"):
        Custom(function=shift, init_args={"bye": 1})
    with pytest.raises(InputError, match="must return"):
        Group("g", {"a": lambda model, x, y: (x, y)}).attack(classifier, batch)
    broken = Group("g", {"a": lambda model, x, y: x * torch.nan}).attack(classifier, batch)
    assert broken.stalled.all() and torch.equal(broken.variants[:, 0], batch.images)


@pytest.mark.parametrize("name", ["images.npz", "images.pt"])
def test_a_file_is_matched_by_source_id(classifier, tmp_path, name, placement):
    device, default = placement
    batch = batch_for(classifier, 3, ids=[70, 5, 12])
    stored, ids = (1 - batch.images)[[2, 0, 1]], [12, 70, 5]
    if name.endswith("npz"):
        pixels = (stored * 255).round().byte().permute(0, 2, 3, 1).numpy()
        np.savez(tmp_path / name, images=pixels, ids=ids)
    else:
        torch.save({"images": stored, "ids": torch.tensor(ids)}, tmp_path / name)
    (tmp_path / "suite.yaml").write_text(f"groups: {{g: {{attack: file, path: {name}}}}}")
    (group,) = load_suite(tmp_path / "suite.yaml").groups
    with torch.device(default):
        attacked = group.seeded(1).attack(classifier.to(device), batch.to(device))
    torch.testing.assert_close(attacked.variants[:, 0].cpu(), 1 - batch.images)


def test_a_file_is_described_by_its_contents_and_checked(classifier, tmp_path):
    batch = batch_for(classifier)

    def saved(name, images, **settings):
        np.save(tmp_path / name, images.numpy())
        return Group("g", {"a": FromFile(path=tmp_path / name, **settings)})

    x = batch.images
    assert saved("a.npy", x).describe() == saved("b.npy", x).describe()
    assert saved("a.npy", x).describe() != saved("c.npy", 1 - x).describe()
    faults = {
        "no image for the source ids": (x[:3], {}),
        "shape": (x[:, :, :5], {}),
        r"\[0, 1\]": (x * 255, {}),
        "beyond eps": (x.flip(0), {"norm": "inf", "eps": 0.1}),
    }
    for index, (message, (images, settings)) in enumerate(faults.items()):
        with pytest.raises(InputError, match=message):
            saved(f"{index}.npy", images, **settings).attack(classifier, batch)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:200])
    with pytest.raises(InputError, match="damaged"):
        FromFile(path=tmp_path / "cut.npy")
