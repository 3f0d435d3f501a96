"""Models from timm and Hugging Face, with their libraries' preprocessing."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import advjury
from advjury import Guard
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.networks.layers import find_layers, layouts
from advjury.networks.loading import hubs
from advjury.networks.loading.hubs import look_up
from tests.helpers import command, load_both

WITH_TEACHER = "LevitForImageClassificationWithTeacher"  # as in the published weights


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
    assert "train 30, fit and calibration (shared) 60, test 30" in " ".join(said.split())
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


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {"size": 32, "image_std": [0.47, 0.48, 0.49]}),
        ("EfficientNet", {"size": 32, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        (
            "EfficientNet",
            {"size": 40, "crop_size": 32, "do_center_crop": True, "include_top": False},
        ),
        ("Levit", {}),
        ("Levit", {"size": {"shortest_edge": 48}, "crop_size": 48}),
        ("PoolFormer", {}),
        ("PoolFormer", {"size": {"height": 48, "width": 48}, "crop_size": 48, "crop_pct": 0.95}),
        ("PoolFormer", {"size": {"shortest_edge": 48}, "crop_size": 48, "crop_pct": 1.2}),
    ],
)
def test_processors_with_rules_of_their_own(kind, settings, vit, tmp_path):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path / "vit")
    entry = look_up(f"hf:{tmp_path / 'vit'}", pretrained=True)
    image = Image.open(photos(tmp_path / "photos", {"ant": 1}, side=301) / "ant/0.png")
    pixels = Data(tmp_path / "photos").sources.preprocessing(entry.wishes).read(image)
    mean, std = (torch.tensor(values)[:, None, None] for values in (entry.mean, entry.std))
    theirs = processor(image, return_tensors="pt")["pixel_values"][0] * std + mean
    torch.testing.assert_close(pixels, theirs, atol=3 / 255, rtol=0)


def test_a_folder_without_a_processor_or_without_some_weights(vit, tmp_path):
    (model, _), name, x = vit, f"hf:{tmp_path / 'vit'}", torch.rand(30, 3, 16, 16)
    (tmp_path / "vit/preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"no preprocessor_config\.json.*`mean` and `std`\.$"):
        load_both(Data(x), architecture=name)
    loaded, _ = load_both(Data(x), architecture=name, mean=[0.4], std=[0.2])
    torch.testing.assert_close(
        loaded.classifier(x), model((x - 0.4) / 0.2).logits, atol=1e-4, rtol=0
    )
    headless = {k: v for k, v in model.state_dict().items() if not k.startswith("classifier")}
    model.save_pretrained(tmp_path / "vit", state_dict=headless)
    with pytest.raises(InputError, match=r"lacks 2 of its network's weights \(classifier"):
        load_both(Data(x), architecture=name, mean=[0.4])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["EfficientNet", "Levit", "PoolFormer", "timm"])
def test_special_preprocessing_reaches_the_stored_guard_and_its_export(kind, tmp_path, monkeypatch):
    import timm
    import transformers

    if kind == "timm":
        config = {"input_size": (3, 32, 32), "crop_pct": 1.15, "interpolation": "bicubic"}
        monkeypatch.setattr(hubs, "timm_config", lambda name: timm.models.PretrainedCfg(**config))
        model, name = timm.create_model("test_resnet").eval(), "timm:test_resnet"
        monkeypatch.setattr(hubs.Published, "download", lambda self: model)
    else:
        sizes = {
            "EfficientNet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
            "Levit": {"image_size": 64, "depths": [1] * 3, "architectures": [WITH_TEACHER]},
            "PoolFormer": {"hidden_sizes": [8] * 4, "depths": [1] * 4},
        }[kind]
        settings = getattr(transformers, f"{kind}Config")(initializer_range=0.2, **sizes)
        model = transformers.AutoModelForImageClassification.from_config(settings).eval()
        processor = getattr(transformers, f"{kind}ImageProcessor")(size=64, crop_size=64)
        for part in (model, processor):
            part.save_pretrained(tmp_path / "model")
        name = f"hf:{tmp_path / 'model'}"
    folder = photos(tmp_path / "photos", {"": 120}, side=90)
    experiment = {
        "detectors": ["margin"],
        "guard": {"images": 4},
        "fitting": False,
        "suites": False,
    }
    advjury.run(experiment, classifier=name, data=folder, out=tmp_path / "run")
    guard, image = Guard.load(tmp_path / "run"), Image.open(folder / "0.png")
    if kind == "timm":
        expected = model(timm.data.create_transform(**config)(image)[None])
    else:
        expected = model(**processor(image, return_tensors="pt")).logits
    x = guard.preprocessing.read(folder / "0.png")[None]
    tolerance = 0.03 * expected.abs().max().item()
    torch.testing.assert_close(guard.classifier(x), expected, atol=tolerance, rtol=0)
    assert command("export", tmp_path / "run", tmp_path / "guard.pt2") == 0
    stored = {"advjury.json": ""}
    label, *_ = torch.export.load(tmp_path / "guard.pt2", extra_files=stored).module()(x)
    about = json.loads(stored["advjury.json"])
    assert label == expected.argmax() and about["preprocessing"] == guard.preprocessing.describe()
    assert ("covers 27×27, and centred on 32×32" in about["input"]) == (kind == "timm")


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
@pytest.mark.parametrize("crop", [0.875, 1.15])
def test_timms_crop_modes(mode, size, crop, monkeypatch, tmp_path):
    timm = pytest.importorskip("timm")
    config = {
        "input_size": (3, 32, 32),
        "crop_pct": crop,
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
