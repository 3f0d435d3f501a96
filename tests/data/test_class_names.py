"""Labels from class folders that are missing, empty or oddly named."""

import json
import os
import random
import unicodedata
import warnings

import pytest
from torch import nn

from advjury.datamodules import Data
from advjury.errors import DataWarning
from tests.helpers import load_both
from tests.image_folders import WHOLE, picture


@pytest.mark.parametrize("seed", range(12))
def test_labels_are_the_models_or_something_is_said(seed, tmp_path):
    """The model knows all of `names`. Some of their folders are missing, empty or unreadable."""
    chance, names = random.Random(seed), ["ant", "bee", "cat", "dog", "eel"]
    fates = {name: chance.choice(["whole"] * 6 + ["missing", "empty", "raw"]) for name in names}
    fates |= dict.fromkeys(chance.sample(names, 2), "whole")
    for number, (name, fate) in enumerate(fates.items()):
        if fate != "missing":
            (tmp_path / name).mkdir()
        if fate == "raw":
            (tmp_path / name / "0.cr2").write_bytes(b"raw")
        for row in range(3 * (fate == "whole")):
            picture(tmp_path / name / f"{row}.png", 3 * number + row)
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 5))
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as said:
        _, data = load_both(Data(tmp_path, **WHOLE), model=model)
    if "missing" not in fates.values():
        assert all(names[label] == name for label, name in data.sources.folder_names.items())
    text = " ".join(str(warning.message) for warning in said)
    assert ("0.cr2" in text) == ("raw" in fates.values())
    assert ("class_names" in text) == ({*fates.values()} != {"whole"})
    with warnings.catch_warnings(action="ignore"):
        _, data = load_both(Data(tmp_path, class_names=names, **WHOLE), model=model)
    assert all(names[label] == name for label, name in data.sources.folder_names.items())


def test_folder_names_from_a_mac_or_in_another_encoding(tmp_path):
    picture(tmp_path / unicodedata.normalize("NFD", "épée") / "0.png", 0)
    picture(tmp_path / os.fsdecode(b"truck\xe9") / "0.png", 1)
    data = Data(tmp_path, class_names=["truck\\xe9", "épée"], **WHOLE)
    assert json.dumps(data.sources.folder_names, ensure_ascii=False).encode()
    assert data.sources.folder_names == {0: "truck\\xe9", 1: "épée"}
