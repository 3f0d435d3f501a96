"""A refusal of labels names the remedies of `advjury attack`, and none of an experiment's."""

from dataclasses import replace

import pytest

from advjury import Guard
from advjury.errors import InputError
from advjury.exchange.labels import clean_labels
from advjury.exchange.victims import Victim
from advjury.support.image_sets import open_images
from tests.exchange.inputs import GUARD, X, write_files


def test_a_folder_that_is_no_class_is_named_in_full(tmp_path):
    victim = replace(Victim.of_guard(Guard.load(GUARD)), class_names={0: "a", 1: "b", 2: "c"})
    photos = write_files(tmp_path, X, ["a/1.png", "old. Rename me/2.png"])
    with pytest.raises(InputError, match=r"'old\. Rename me' is none of them.*--labels") as refusal:
        clean_labels(open_images(photos), victim)
    assert "class_names" not in str(refusal.value)
