"""The bundled modules with a user's model and loaders, under a Trainer and in a run."""

import copy

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advjury
from advjury.attacks import FGSM
from advjury.datamodules import AttackedDataModule, Data
from advjury.errors import InputError
from advjury.lightning_modules import (
    ClassifierModule,
    DSSModule,
    EPSModule,
    InpainterModule,
    LiBReModule,
    ShallowModule,
    WitnessModule,
)
from tests.helpers import write_shapes

LOSSES = ["ace", "kl", "fr", "gini"]
ATTACKS = {
    "groups": {
        name: {"attack": "fgsm", "eps": eps, "loss": LOSSES}
        for name, eps in (("a", 0.2), ("b", 0.3))
    }
}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"accelerator": "cpu", "enable_checkpointing": False}


class Net(nn.Sequential):
    def __init__(self, width=8):
        pool = [nn.AdaptiveAvgPool2d((3, 1)), nn.Flatten(), nn.Linear(3 * width, 3)]
        super().__init__(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), *pool)


class Plain(LightningDataModule):
    def __init__(self, x, y):
        super().__init__()
        self.pair = x, y

    def setup(self, stage):
        self.dataset = TensorDataset(*self.pair)

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=16)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes") / "shapes.npz")


@pytest.fixture(scope="module")
def pair(shapes):
    x, y = Data(shapes)["train"].batch(slice(56))
    return x, y


@pytest.fixture(scope="module")
def trained(pair):
    torch.manual_seed(0)
    model = Net()
    Trainer(max_epochs=12, **QUIET).fit(ClassifierModule(model=model, lr=0.03), Plain(*pair))
    return model.eval()


def test_a_users_model_is_trained_in_place_and_its_checkpoint_never_names_it(
    pair, trained, tmp_path
):
    x, y = pair
    assert (trained(x).argmax(1) == y).all()
    module, trainer = (
        ClassifierModule(model=f"{__name__}.Net", init_args={"width": 4}),
        Trainer(max_epochs=1, **QUIET),
    )
    trainer.fit(module, Plain(x, y))
    trainer.save_checkpoint(path := tmp_path / "own.ckpt")
    assert b"test_user_models" not in path.read_bytes()
    with pytest.raises(InputError, match="model="):
        ClassifierModule.load_from_checkpoint(path)
    loaded = ClassifierModule.load_from_checkpoint(path, model=Net(4))
    torch.testing.assert_close(loaded.eval()(x), module.eval()(x))


def test_a_plain_loader_gives_the_figures_of_a_loop(pair):
    (x, y), module, trainer = pair, ClassifierModule(), Trainer(max_epochs=2, **QUIET)
    loader = DataLoader(TensorDataset(x, y), 10)
    trainer.fit(module, loader, loader)
    logits = module.eval()(x)
    assert logits.shape == (56, 3)
    (logged,) = trainer.test(module, loader, verbose=False)
    assert logged["test/loss"] == pytest.approx(nn.functional.cross_entropy(logits, y).item())
    predicted = torch.cat([part["prediction"] for part in trainer.predict(module, loader)])
    assert torch.equal(predicted, logits.argmax(1))


@pytest.mark.parametrize("name", ["inpainter", "eps", "libre"])
def test_modules_without_attacks_learn_from_a_plain_datamodule(name, pair, trained):
    module = {
        "inpainter": lambda: InpainterModule(4, 2),
        "eps": lambda: EPSModule(4),
        "libre": lambda: LiBReModule(2, block="0", classifier=trained, lr=0.03),
    }[name]()
    data, trainer = Plain(*pair), Trainer(max_epochs=4, **QUIET)
    before = trainer.validate(module, data, verbose=False)[0]["val/loss"]
    trainer.fit(module, data)
    after = trainer.test(module, data, verbose=False)[0]["test/loss"]
    assert after < before
    losses = torch.cat([part["loss"] for part in trainer.predict(module, data)])
    assert losses.mean().item() == pytest.approx(after, rel=1e-4)


@pytest.mark.parametrize("kind", [ShallowModule, DSSModule])
def test_own_attacks_equal_a_wrapped_datamodule_and_the_checkpoint_scores(
    kind, pair, trained, tmp_path
):
    x, y = pair
    inpainter = InpainterModule(4, 2).build(x.shape[1:], 3)
    settings = (
        {"width": 8, "optimizer": "adam"}
        if kind is ShallowModule
        else {"inpainter": inpainter, "loops": 1}
    )
    modules = kind(**settings, classifier=trained, attacks=ATTACKS), kind(**settings)
    datas = Plain(x, y), AttackedDataModule(trained, ATTACKS, datamodule=Plain(x, y))
    figures = []
    for module, data in zip(modules, datas, strict=True):
        (trainer := Trainer(max_epochs=2, **QUIET)).fit(module, data)
        figures.append(trainer.test(module, data, verbose=False)[0])
        figures[-1] = {k: float(v) for k, v in trainer.callback_metrics.items()}
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict())
    assert figures[0] == pytest.approx(figures[1]) and "test/b/agree/auroc" in figures[0]

    trainer.save_checkpoint(tmp_path / "own.ckpt")
    loaded = kind.load_from_checkpoint(tmp_path / "own.ckpt", classifier=trained)
    name, attacked = (
        next(iter(loaded(x))),
        [FGSM(eps=0.3, loss=loss)(trained, x, y) for loss in LOSSES],
    )
    fooled = torch.stack([trained(images).argmax(1) != y for images in attacked], 1)
    lowest = (
        torch.stack([loaded(images)[name] for images in attacked], 1)
        .masked_fill(~fooled, 1e9)
        .amin(1)
    )
    scores = torch.cat([loaded(x)[name], lowest[fooled.any(1)]]).detach()
    expected = roc_auc_score(torch.arange(len(scores)) >= len(x), scores)
    assert figures[0][f"test/b/{name}/auroc"] == pytest.approx(expected, abs=2e-3)
    predicted = Trainer(**QUIET).predict(modules[0], datas[0])
    found = torch.cat([part[name][:, 0] for part in predicted])
    torch.testing.assert_close(found, loaded(x)[name].double().sigmoid(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("module", "loader", "message"),
    [
        (ShallowModule, lambda x, y: DataLoader(TensorDataset(x, y), 8), "`attacks`"),
        (LiBReModule, lambda x, y: DataLoader(TensorDataset(x, y), 8), "`classifier=`"),
        (ClassifierModule, lambda x, y: DataLoader(x, 8), r"\(images, labels\)"),
        (ClassifierModule, lambda x, y: DataLoader(TensorDataset(x * 255, y), 8), r"\[0, 1\]"),
        (ClassifierModule, lambda x, y: iter([(x, y)]), "only once"),
    ],
)
def test_what_is_missing_is_named(module, loader, message, pair):
    with pytest.raises(InputError, match=message):
        Trainer(max_epochs=1, **QUIET).fit(module(), loader(*pair))


def run(shapes, out, **classifier):
    settings = {
        "data": {"source": shapes, "reference": 0, "calibration": 20},
        "detectors": ["margin"],
    }
    group = {"groups": {"g": {"attack": "fgsm", "eps": 0.2}}}
    settings |= {"fitting": group, "suites": {"s": group}, "trainer": {"accelerator": "cpu"}}
    return advjury.run(settings | {"classifier": {"min_accuracy": 0} | classifier}, out=out)


def test_a_run_fine_tunes_a_users_model_from_its_weights(shapes, pair, trained, tmp_path, capsys):
    torch.save(trained.state_dict(), weights := tmp_path / "start.pt")
    section = {"model": f"{__name__}.Net", "checkpoint": str(weights), "epochs": 1, "lr": 1e-3}
    run(shapes, tmp_path / "given", **section)
    assert not (tmp_path / "given/classifier").exists()  # as released: `train` has to ask for it
    section |= {"train": True, "attack": {"attack": "fgsm", "eps": 0.05}}
    run(shapes, tmp_path / "tuned", **section)
    tuned = advjury.Guard.load(tmp_path / "tuned", model=Net).classifier.model
    change = (tuned[0].weight - trained[0].weight).abs().max()
    assert 0 < change < 0.002
    capsys.readouterr()
    run(shapes, tmp_path / "tuned", **section)
    assert "redoing" not in capsys.readouterr().out
    torch.save(Net().state_dict(), weights)
    run(shapes, tmp_path / "tuned", **section)
    assert "the starting classifier changed" in capsys.readouterr().out

    mine = copy.deepcopy(trained)
    run(shapes, tmp_path / "object", model=mine, train=True, epochs=1)
    torch.testing.assert_close(mine.state_dict(), trained.state_dict(), rtol=0, atol=0)


class Auxiliary(nn.Module):
    """Has a second head in training mode, as GoogLeNet does."""

    def __init__(self, pack):
        super().__init__()
        self.main, self.second, self.pack = nn.Linear(48, 3), nn.Linear(48, 3), pack

    def forward(self, x):
        x = x.flatten(1)
        return self.pack(x, self.main(x), self.second(x)) if self.training else self.main(x)


@pytest.mark.parametrize(
    "pack",
    [
        lambda features, main, second: (features, main, None, second),
        lambda features, main, second: {"aux": second, "out": main},
    ],
    ids=["tuple", "dict"],
)
def test_auxiliary_heads_are_trained_with_their_share_of_the_loss(pack):
    x, y, model = torch.rand(6, 3, 4, 4), torch.arange(6) % 3, Auxiliary(pack)
    loader, before = DataLoader(TensorDataset(x, y), 6), copy.deepcopy(model)
    recipe = {"optimizer": "sgd", "lr": 1, "schedule": "constant"}
    Trainer(max_steps=1, **QUIET).fit(ClassifierModule(model=model, **recipe), loader)
    for name, share in (("main", 1), ("second", 0.3)):
        head = before.get_submodule(name)
        nn.functional.cross_entropy(head(x.flatten(1)), y).backward()
        expected = head.weight - share * head.weight.grad
        torch.testing.assert_close(model.get_submodule(name).weight, expected)
    Trainer(max_steps=1, **QUIET).fit(witness := WitnessModule(classifier=model), loader)
    assert not torch.equal(witness.network.model.main.weight, model.main.weight)
