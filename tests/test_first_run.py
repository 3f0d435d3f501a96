"""A published model's name and a folder: classes, splits, members, memory and messages."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from torch import nn

from advjury import Classifier, Guard
from advjury.attacks import FGSM, PGD, Group
from advjury.datamodules import Data
from advjury.datamodules.cache import AttackCache
from advjury.detectors import JTLA, KDBU, Mahalanobis
from advjury.detectors.shallow import shallow_network
from advjury.errors import InputError
from advjury.experiment.config.layers import overlaid, read_experiment
from advjury.experiment.config.read import read_config
from advjury.experiment.prepare import prepare
from advjury.networks.layers import find_layers, layouts
from advjury.networks.loading.classes import match_folders
from advjury.networks.loading.hubs import look_up
from advjury.support.batches import ImageBatch, LogitBatch
from tests.helpers import command, load_both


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
    assert "ant is 3 (ant)" in said and "train 30, fit 36, calibration 24, test 30" in said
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


def plan(images, side=8, **sections):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 9), nn.Linear(9, 3))
    x = torch.rand(images, 3, side, side)
    given = read_experiment("quick") | {"classifier": {"model": model}, "data": {"source": x}}
    return prepare(read_config("quick", overlaid(given, sections)))


def test_few_images_are_shared_out_unless_a_size_is_given():
    data = plan(230, detectors={"lid": {}}).splits
    ids = [data[name].ids.tolist() for name in ("train", "reference", "fit", "calibration", "test")]
    assert list(map(len, ids)) == [50, 30, 60, 40, 50] and len(set(np.concatenate(ids))) == 230
    assert len(plan(500).splits["calibration"]) == 20
    with pytest.raises(InputError, match="19 or more calibration images, and there are 9"):
        plan(230, data={"fit": 20})


def test_large_images_take_the_large_values_and_the_users_own_stand():
    large = plan(100, side=130, suites={"adaptive": {"images": 7}})
    assert [evaluation.suite.images for evaluation in large.config.suites] == [30, 7]
    assert [evaluation.suite.images for evaluation in plan(100).config.suites] == [200, 50]


def test_all_problems_of_the_settings_are_reported_together_before_any_file(capsys):
    mistakes = ["detectors.nsss={}", "batch_sise=3", "guard.false_alarm_rate=low", "data=nowhere/"]
    mistakes += ["suites.mead.groups.deepfool=deepfoul", "fitting.groups.linf-1.eps=8"]
    assert command("run", "quick", "--set", *mistakes, "classifier=torchvision:resnet18") == 2
    said = capsys.readouterr().err
    assert "There are 5 problems" in said
    for hint in ("'nss'", "'batch_size'", "not 'low'", "'deepfool'", "8/255"):
        assert hint in said


@pytest.mark.parametrize("count", [400, 12])
def test_one_image_of_each_class_gives_one_gaussian(count):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 20), nn.Linear(20, 1000)).eval()
    x, new = torch.rand(count, 3, 4, 4), torch.rand(5, 3, 4, 4)
    found = Mahalanobis().fit_reference(model, x, torch.arange(count)).features(model, new)
    z, queries = (model[:2](images).detach().double().numpy() for images in (x, new))
    variances, axes = np.linalg.eigh(np.cov(z.T, bias=True))
    inverse = axes / variances.clip(variances[variances > 1e-9].min()) @ axes.T
    distances = cdist(queries, z.mean(0)[None], "mahalanobis", VI=inverse)
    np.testing.assert_allclose(found.exp(), distances**2 / 2, rtol=1e-3)
    for kind in (KDBU, JTLA):
        features = kind().fit_reference(model, x, torch.arange(count)).features(model, new)
        assert features.isfinite().all() and features[:, 0].std() >= (kind is KDBU) * 1e-3


def test_shallow_detectors_read_the_largest_of_many_logits_and_old_ones_all():
    network, logits = shallow_network(1000, 4), torch.randn(6, 1000)
    nn.init.normal_(network[4].weight)
    labels = torch.where(torch.arange(6) < 3, logits.argmax(1), 1000)
    flags = torch.ones(6, 1, dtype=torch.bool)
    small = LogitBatch(
        torch.arange(6), labels, "", ("",), logits, logits[:, None], flags, flags
    ).largest(100)
    assert small.correct.tolist() == [True] * 3 + [False] * 3 and small.logits.shape == (6, 100)
    torch.testing.assert_close(network(logits.flip(1)), network(small.logits))
    old = nn.Sequential(nn.Linear(1000, 4), *network[1:])
    network.load_state_dict(old.state_dict())
    torch.testing.assert_close(network(logits), old(logits))


@pytest.mark.parametrize(("attack", "share"), [(FGSM(), 0.25), (PGD(), 0.5), (PGD(norm=2), 1)])
def test_the_cache_is_smaller_than_float32_and_loses_nothing(attack, share, tmp_path, monkeypatch):
    classifier = Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(3072, 9), nn.Tanh(), nn.Linear(9, 3))
    )
    x = torch.randint(256, (4, 3, 32, 32)) / 255
    batch, group = ImageBatch(torch.arange(4), torch.zeros(4).long(), x), Group("g", {"a": attack})
    fresh = AttackCache([tmp_path], classifier).attack(group, batch, False).variants
    monkeypatch.setattr(type(attack), "search_stacked", None)
    assert torch.equal(
        AttackCache([tmp_path], classifier).attack(group, batch, False).variants, fresh
    )
    assert next(tmp_path.glob("*/*")).stat().st_size < share * x.nbytes
