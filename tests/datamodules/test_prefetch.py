"""Worker processes read the batches that one process would, also across a resume."""

import itertools
import os
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from advjury.datamodules import ImageDataModule
from advjury.errors import InputError
from advjury.lightning_modules import Module
from tests.helpers import command, write_shapes


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes") / "shapes.npz")


def noisy(image):
    return (image + 0.05 * torch.rand_like(image) * np.random.rand()).clamp(0, 1)


class Noting(Dataset):
    """Each label is 1 where a worker read the image."""

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return torch.full((1, 4, 4), row / 40), int(torch.utils.data.get_worker_info() is not None)


def test_workers_read_what_one_process_would(tmp_path):
    for row in range(24):
        (folder := tmp_path / "ab"[row % 2]).mkdir(exist_ok=True)
        Image.fromarray(np.full((9, 9, 3), 10 * row, np.uint8)).save(folder / f"{row}.png")
    state, epochs = torch.get_rng_state(), []
    for workers in (0, 2):
        data = ImageDataModule(
            {"source": tmp_path}, 4, num_workers=workers, transform=f"{__name__}.noisy"
        )
        epochs.append([(batch.ids, *batch) for batch in data.train_dataloader()])
    torch.testing.assert_close(*epochs, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert epochs[0][0][1].std((1, 2, 3)).min() > 0  # transformed, unlike validation
    assert next(iter(data.val_dataloader())).images.std((1, 2, 3)).max() < 1e-6
    (tmp_path / "a/0.png").write_bytes(b"no picture")
    with pytest.raises(InputError, match=r"^Cannot read '.*0\.png'"):
        for split in ("train", "fit", "calibration", "reference", "test"):
            data._selections["train"] = split, None, 0
            list(data.train_dataloader())


def test_a_dataset_is_read_by_workers_by_default():
    batches = ImageDataModule({"source": Noting()}, 8).train_dataloader()
    assert all(y.all() for _, y in batches)


def test_a_signal_to_the_workers_too_saves_and_the_resume_is_exact(shapes, tmp_path, monkeypatch):
    def fit(out):
        data = [f"--data.images.source={shapes}", "--data.batch_size=16", "--data.num_workers=2"]
        flags = [*data, f"--data.transform={__name__}.noisy", "--trainer.max_epochs=2"]
        return command("fit", "--config", "classifier", "--out", tmp_path / out, *flags)

    start, calls = Module.on_train_batch_start, []

    def signalling(self, batch, index):
        calls.append(1)
        if len(calls) == 8:
            workers = torch.multiprocessing.active_children()
            assert len([worker for worker in workers if worker.daemon]) == 2
            for process in (os.getpid(), *(worker.pid for worker in workers if worker.daemon)):
                os.kill(process, signal.SIGTERM)
        start(self, batch, index)

    with monkeypatch.context() as patch:
        patch.setattr(Module, "on_train_batch_start", signalling)
        assert fit("stopped") == 143
    assert fit("stopped") == fit("whole") == 0
    weights = [
        torch.load(tmp_path / out / "fit/last.ckpt")["state_dict"] for out in ("stopped", "whole")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


STREAM = np.random.default_rng(0)


class Drawing:
    """Fills an image with the next number of a source that it makes at its first call."""

    def __init__(self, make):
        self.make, self.draw = make, None

    def __call__(self, image):
        self.draw = self.draw or self.make()
        return torch.full_like(image, float(self.draw()))


DRAWS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "Random": lambda: random.Random(0).random,
    "torch": lambda: partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
    "a global": lambda: lambda: STREAM.random(),
    "a counter": lambda: (step / 1000 for step in itertools.count()).__next__,
}


def drawn(source, workers, transform=None):
    """The first pixel of each training image, in two epochs."""
    data = ImageDataModule({"source": source}, 8, num_workers=workers, transform=transform)
    batches, pixels = data.train_dataloader(), []
    for epoch in range(2):
        batches.position = lambda epoch=epoch: (epoch, 0)
        pixels += [value for x, _ in batches for value in x[:, 0, 0, 0].tolist()]
    return pixels


@pytest.mark.parametrize("kind", DRAWS)
def test_a_transforms_own_draws_never_repeat(kind):
    source = torch.rand(40, 1, 4, 4), torch.zeros(40)
    alone, with_workers = (drawn(source, n, Drawing(DRAWS[kind])) for n in (0, 2))
    assert alone == with_workers and len(set(alone)) == 48
    reader = ImageDataModule({"source": source}, transform=Drawing(DRAWS[kind])).train_dataloader()
    assert reader.reader.transform.follows_seeds(reader.images) == (kind != "a counter")


class Augmenting(Noting):
    def __getitem__(self, row):
        return torch.rand(1, 4, 4), 0


def test_a_datasets_own_draws_are_new_in_each_epoch_of_training_only():
    alone, with_workers = (drawn(Augmenting(), workers) for workers in (0, 2))
    assert alone == with_workers and len(set(alone)) == 48
    data = ImageDataModule({"source": Augmenting()}, num_workers=0)
    assert torch.equal(next(iter(data.test_dataloader())).images, data.splits["test"].floats)
