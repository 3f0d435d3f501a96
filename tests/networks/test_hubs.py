"""Models from timm and Hugging Face, with their libraries' preprocessing."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from advjury import Guard
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.networks.layers import find_layers, layouts
from advjury.networks.loading import hubs
from advjury.networks.loading.hubs import look_up
from tests.helpers import command, load_both


def photos(root, counts, side=20):
    random = np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            blobs = Image.fromarray(random.integers(0, 256, (3, 4, 3), dtype=np.uint8))
            blobs.resize((side + 8, side)).save(root / name / f"{number}.png")
    return root


@pytest.fixture
def vit(tmp_path):
    import transformers

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    names = dict(enumerate(["owl", "tabby, tabby cat", "bee", "ant"]))
    config = transformers.ViTConfig(
        image_size=16, patch_size=4, id2label=names, initializer_range=0.5, **sizes
    )
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size=16, image_mean=[0.4] * 3, image_std=[0.2] * 3)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "vit")
    return model, processor


def test_a_hugging_face_model_goes_from_its_name_to_a_guard(vit, tmp_path, capsys):
    folder = photos(tmp_path / "photos", {"ant": 60, "tabby_cat": 60})
    settings = [f"data={folder}", f"classifier=hf:{tmp_path / 'vit'}", "classifier.min_accuracy=0"]
    settings += ["fitting.only=[linf-16]", "suites.adaptive=false", "suites.mead.only=[linf-8]"]
    assert command("run", "quick", "--out", tmp_path / "run", "--set", *settings) == 0
    said = capsys.readouterr().out
    assert "ant is 3 (ant)" in said
    assert "train 30, fit and calibration in turn 60, test 30" in " ".join(said.split())
    assert re.search(r"Estimate for the whole run: about \d+ s", said).start() < said.index(
        "features/"
    )
    shutil.rmtree(tmp_path / "vit")
    guard, (model, processor) = Guard.load(tmp_path / "run"), vit
    assert command("detect", tmp_path / "run", folder / "ant/0.png", "--format", "json") == 0
    (row,) = json.loads(capsys.readouterr().out)
    expected = model(**processor(Image.open(folder / "ant/0.png"), return_tensors="pt")).logits[0]
    assert row["class"] == model.config.id2label[int(expected.argmax())]
    assert row["confidence"] == pytest.approx(expected.softmax(0).max().item(), abs=0.02)
    x = torch.rand(2, 3, 16, 16)
    found = layouts(guard.classifier, x, find_layers(guard.classifier, x))
    assert found[-1].class_token == 0


def test_an_unknown_preprocessing_is_refused(vit, tmp_path):
    import transformers

    transformers.MobileViTImageProcessor(size=16, crop_size=16).save_pretrained(tmp_path / "vit")
    with pytest.raises(InputError, match="prepares images in a way"):  # it swaps red and blue
        look_up(f"hf:{tmp_path / 'vit'}", pretrained=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_hub_models_give_their_librarys_logits(name, tmp_path):
    import transformers

    folder = photos(tmp_path, {"n01440764": 10, "n03888257": 10}, side=300)
    model, data = load_both(Data(str(folder)), model=name)
    classifier, file = model.classifier, folder / "n01440764/0.png"
    assert sorted(data.sources.folder_names) == [0, 701] and data.label_names[701].startswith(
        "parachute"
    )
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(
        Image.open(file), return_tensors="pt"
    )
    expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
    torch.testing.assert_close(
        classifier(data.preprocessing.read(file)[None]), expected, rtol=0, atol=0.2
    )


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(90, 50), (41, 77), (64, 64)])
def test_timms_crop_modes(mode, size, monkeypatch, tmp_path):
    timm = pytest.importorskip("timm")
    config = {
        "input_size": (3, 32, 32),
        "crop_pct": 0.875,
        "crop_mode": mode,
        "interpolation": "bicubic",
    }
    monkeypatch.setattr(hubs, "timm_config", lambda name: timm.models.PretrainedCfg(**config))
    entry = hubs.look_up("timm:any", False)
    coarse = np.random.default_rng(0).integers(0, 255, (6, 6, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    image.save(tmp_path / "0.png")
    preprocessing = Data(tmp_path).sources.preprocessing(entry.wishes)
    theirs = timm.data.create_transform(**config, normalize=False)(image) / 255
    torch.testing.assert_close(preprocessing.read(image), theirs, atol=2 / 255, rtol=0)
