"""Training sections that are given a checkpoint instead."""

import torch

import advjury
from tests.helpers import command, smoke


def test_sections_take_checkpoints_and_give_the_trained_runs_results(smoke_run, tmp_path, capsys):
    given = [
        f"{name}={{checkpoint: {smoke_run / name}/last.ckpt}}"
        for name in ("classifier", "shallow", "inpainter")
    ]
    assert command(*smoke(tmp_path / "run", *given)) == 0
    assert not list(tmp_path.glob("run/*/weights.safetensors"))
    lines = [
        (folder / "results.csv").read_text().splitlines()
        for folder in (tmp_path / "run", smoke_run)
    ]
    assert [line.split(",")[:9] for line in lines[0]] == [line.split(",")[:9] for line in lines[1]]
    x = torch.rand(3, 1, 28, 28)
    scores = [advjury.Guard.load(folder)(x).score for folder in (tmp_path / "run", smoke_run)]
    torch.testing.assert_close(*scores)
    assert command(*smoke(tmp_path / "other", *given[1:], "classifier.lr=5e-3")) == 2
    assert "trained against another classifier" in capsys.readouterr().err
