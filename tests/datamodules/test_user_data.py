"""`fit` notices changed data in a user's own datamodule."""

import itertools
import json
import os

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, Dataset, IterableDataset, random_split

from advjury.datamodules.user_data import identify_data
from advjury.support.storage import fingerprint
from tests.helpers import command


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows, self.generator = rows, np.random.default_rng()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, place):
        noise = torch.rand(()) + float(self.generator.random())
        return torch.tensor(self.rows[place, :2]) + noise, int(self.rows[place, 2])


class Mine(LightningDataModule):
    def __init__(self, file: str):
        super().__init__()
        self.file = file

    def setup(self, stage):
        self.train, self.val = random_split(Augmented(np.load(self.file)), [0.9, 0.1])

    def train_dataloader(self):
        return DataLoader(self.train, 20, shuffle=True)

    def val_dataloader(self):
        return [DataLoader(self.val, 20)]


class Linear(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return (self.layer(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def saved(folder, changed=None):
    rows = np.linspace(0, 1, 120, dtype=np.float32).reshape(40, 3)
    if changed:
        rows[changed] += 1
    np.save(folder / "rows.npy", rows)
    return str(folder / "rows.npy")


def test_any_item_counts_and_no_random_draw_does(tmp_path):
    state = torch.get_rng_state()
    first, again = (identify_data(Mine(saved(tmp_path))) for _ in range(2))
    assert first is not None and first == again and torch.equal(state, torch.get_rng_state())
    places = [*((row, 0) for row in range(0, 40, 8)), (39, 2)]
    assert len({first, *(identify_data(Mine(saved(tmp_path, at))) for at in places)}) == 7


class Endless(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return map(self.draw, itertools.count())


@pytest.mark.parametrize(("draw", "known"), [(float, True), (lambda _: os.urandom(8), False)])
def test_a_stream_is_known_if_it_repeats(draw, known):
    data = LightningDataModule()
    data.train_dataloader = lambda: DataLoader(Endless(draw))
    assert (identify_data(data) is not None) == known


def test_a_fit_is_redone_only_for_changed_data(tmp_path, capsys):
    def fit(changed=None):
        classes = ["--model", f"{__name__}.Linear", "--data", f"{__name__}.Mine"]
        trainer = ["--trainer.max_epochs", 1, "--trainer.accelerator", "cpu"]
        data = ["--data.file", saved(tmp_path, changed)]
        assert command("fit", *classes, *data, *trainer, "--out", tmp_path / "run") == 0
        return " ".join(capsys.readouterr().out.split())

    fit()
    record = json.loads((path := tmp_path / "run/fit/stage.json").read_text())
    del record["inputs"]["datamodule's data"]  # as an earlier version stored it
    key = fingerprint(record["settings"], record["inputs"])
    path.write_text(json.dumps(record | {"key": key, "format_version": 2}))
    assert "fit: skipping" in fit()
    assert "redoing, because the datamodule's data changed" in fit((30, 1))
