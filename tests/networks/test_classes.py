"""Matching the names of folders to a published model's classes."""

import pytest

from advjury.errors import InputError
from advjury.networks.loading.classes import match_folders
from advjury.networks.loading.hubs import look_up


@pytest.mark.parametrize("model", ["timm/resnet18.a1_in1k", "torchvision:resnet18"])
def test_folders_are_matched_to_imagenets_classes(model):
    names = look_up(model, pretrained=True).names
    folders = {"n01440764": 0, "n02102040-springer": 217, "Chain_Saw": 491, "gasoline pump": 571}
    assert match_folders(list(folders), names) == folders
    assert match_folders(["10", "2", "999"], names) == {"10": 10, "2": 2, "999": 999}
    assert match_folders(["mine", "yours"], names) is None
    with pytest.raises(InputError, match=r"'tensh' is none of them \(is it 'tench'"):
        match_folders(["tensh", "goldfish"], names)


def test_a_name_of_two_classes_is_refused():
    with pytest.raises(InputError, match="'crane' may be 0 or 2"):
        match_folders(["crane", "owl"], ["crane", "owl", "crane"])
    with pytest.raises(InputError, match="is it 'dog'"):  # sorted, the fox would be a dog
        match_folders(["cat", "dogs", "fox"], ["cat", "fox", "dog"])
    assert match_folders(["cat", "dogs", "fox"], ["cat", "dog", "fox"]) is None
