import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advjury
from advjury.attacks import FGSM
from advjury.callbacks import AgreeCallback
from advjury.datamodules import AttackedDataModule, Data
from tests.helpers import forked, write_shapes

ATTACKS = {
    "groups": {
        "strong": {"attack": "fgsm", "eps": [0.1, 0.3]},
        "weak": {"attack": "fgsm", "eps": 0.01},
    }
}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Own(LightningModule):
    """A user's module, which knows nothing of advjury."""

    def __init__(self, features=16):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(features, 3))

    def forward(self, x):
        return self.net(x)

    def detector_probabilities(self, images):
        return {"spread": images.flatten(1).std(1), "doubt": 1 - self(images).softmax(1).amax(1)}

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def examples(module, count=37):
    x = torch.rand(count, 1, 4, 4, generator=torch.Generator().manual_seed(1))
    return x, module(x).argmax(1)


def expected(module, x, y, budgets):
    variants = [FGSM(eps=eps)(module.net, x, y) for eps in budgets]
    fooled = torch.stack([module(v).argmax(1) != y for v in variants], 1)
    members = [module.detector_probabilities(v) for v in (x, *variants)]
    scores = {name: torch.stack([m[name] for m in members], 1).detach() for name in members[0]}
    scores["agree"] = advjury.agree(torch.stack(list(scores.values()), -1).double())
    return {name: advjury.mead(s[:, 0], s[:, 1:], fooled) for name, s in scores.items()}


def check_plain_batches(solver="closed-form", **trainer):
    module = Own()
    x, y = examples(module)
    wanted = expected(module, x, y, (0.1, 0.3))
    callback = AgreeCallback(ATTACKS, solver=solver)
    loader = DataLoader(TensorDataset(x, y), 8)
    (logged,) = Trainer(callbacks=callback, **QUIET, **trainer).test(module, loader, verbose=False)
    assert len({found.auroc for found in wanted.values()}) == 3
    for name, found in wanted.items():
        assert logged[f"test/strong/{name}/auroc"] == pytest.approx(found.auroc, abs=1e-6)
        assert logged[f"test/strong/{name}/fpr95"] == pytest.approx(found.fpr95, abs=1e-6)


@pytest.mark.parametrize("solver", ["closed-form", "slsqp"])
def test_a_default_trainer_tests_a_users_module(solver):
    check_plain_batches(solver)


def on_two_ranks(rank):
    check_plain_batches(accelerator="cpu", devices=2, strategy="ddp")


def test_images_that_the_sampler_repeats_count_once(tmp_path):
    for ended in forked([], tmp_path, ranks=2, before=on_two_ranks):
        assert ended.code == 0, ended.output


def test_a_checkpoint_monitors_the_aggregate(tmp_path):
    module = Own()
    x, _ = examples(module)
    loader = DataLoader(TensorDataset(x, x[:, 0, 0, :3].argmax(1)), 8)
    best = ModelCheckpoint(tmp_path, monitor="val/strong/agree/auroc", mode="max")
    trainer = Trainer(callbacks=[AgreeCallback(ATTACKS), best], max_epochs=3, **QUIET)
    trainer.fit(module, loader, loader)
    kept = Own.load_from_checkpoint(best.best_model_path, map_location="cpu")
    wanted = expected(kept, *loader.dataset.tensors, (0.1, 0.3))["agree"].auroc
    assert float(best.best_model_score) == pytest.approx(wanted, abs=1e-6)


def test_scores_far_outside_the_unit_interval_keep_their_order(tmp_path):
    class Loud(Own):
        def detector_log_odds(self, images):
            return {"loud": 100 + 1000 * images.flatten(1).std(1)}

    module = Loud(3 * 12 * 14)
    attacks = {"groups": {"fgsm": {"attack": "fgsm", "eps": 0.02}}}
    images = Data(write_shapes(tmp_path / "a.npz"))
    data = AttackedDataModule(module.net, attacks, images=images, eval_batch_size=7)
    trainer = Trainer(callbacks=AgreeCallback(), **QUIET)
    (logged,) = trainer.test(module, data, verbose=False)

    batch = images["test"].batch(slice(None))
    attacked = FGSM(eps=0.02)(module.net, batch.images, batch.labels)
    attacked = attacked[module(attacked).argmax(1) != batch.labels]
    scores = module.detector_log_odds(torch.cat([batch.images, attacked]))["loud"]
    wanted = roc_auc_score([0] * len(batch) + [1] * len(attacked), scores)
    assert wanted != 0.5
    assert logged["test/fgsm/loud/auroc"] == pytest.approx(wanted, abs=1e-6)


def test_no_successful_attack_is_nan_not_zero():
    module = Own()
    callback = AgreeCallback({"groups": {"none": {"attack": "fgsm", "eps": 0}}})
    loader = DataLoader(TensorDataset(*examples(module)), 8)
    (logged,) = Trainer(callbacks=callback, **QUIET).validate(module, loader, verbose=False)
    assert math.isnan(logged["val/none/agree/auroc"]) and logged["val/none/attack_success"] == 0


@pytest.mark.parametrize(
    ("offer", "attacks", "message"),
    [
        (lambda x: {"raw": x.sum((1, 2, 3))}, ATTACKS, r"outside \[0, 1\]"),
        (lambda x: {"wide": x}, ATTACKS, "one value for each image"),
        (lambda x: {}, None, "needs attacked images"),
    ],
)
def test_misuse_is_explained(offer, attacks, message):
    module = Own()
    module.detector_probabilities = offer
    loader = DataLoader(TensorDataset(*examples(module)), 8)
    with pytest.raises(ValueError, match=message):
        Trainer(callbacks=AgreeCallback(attacks), **QUIET).test(module, loader)
