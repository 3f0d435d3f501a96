import argparse
import copy
import dataclasses
import json
import sys
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torchvision import models

from advjury.data.checks import check_accuracy
from advjury.data.load_model import ModelConfig
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.networks.candidates import CandidateNetwork
from advjury.networks.layers import find_block, find_layers
from advjury.networks.loading.models import ModelSpec, user_network
from tests.helpers import load_both

X = torch.rand(40, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Named = namedtuple("Named", "features logits")


class Net(nn.Module):
    def __init__(self, classes=4, finish=None):
        super().__init__()
        self.layer1 = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU())
        self.layer2 = nn.Sequential(nn.Conv2d(5, 6, 3), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(6, classes)
        self.finish = finish

    def forward(self, x):
        features = self.layer2(self.layer1(x)).mean((2, 3))
        logits = self.head(features)
        return logits if self.finish is None else self.finish(logits, features)


class Rigid(Net):
    def forward(self, x):
        return {"logits": super().forward(x.view(len(x), 3, 8, 8))}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)


def load(source=X, **settings):
    return load_both(Data(source), **settings)[0].classifier


def logits_of(network, x=X):
    plain = copy.deepcopy(network).eval()
    plain.finish = None
    return plain(x).detach()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


SAVINGS = {
    "bare": lambda state: state,
    "parallel": lambda state: {"model": prefixed("_orig_mod.module.", state), "epoch": 3},
    "inner": lambda state: {k.replace("2.", "2._orig_mod.", 1): v for k, v in state.items()},
    "script": lambda state: {
        "model_state_dict": state,
        "optimizer": {"state": {0: {"step": torch.ones(())}}},
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
    },
    "lightning": lambda state: {
        "state_dict": prefixed("system.backbone.", state) | {"loss.weight": torch.ones(4)},
        "pytorch-lightning_version": "2.6",
    },
}


@pytest.mark.parametrize("how", [*SAVINGS, "safetensors", "cuda"])
def test_checkpoints_as_people_save_them(how, monkeypatch):
    trained, fresh = Net(), Net()
    before = logits_of(fresh)
    if how == "safetensors":
        safetensors.torch.save_file(trained.state_dict(), "weights")
    else:
        with monkeypatch.context() as patch:
            if how == "cuda":
                patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
            torch.save(SAVINGS.get(how, dict)(trained.state_dict()), "weights")
    torch.testing.assert_close(load(model=fresh, checkpoint="weights")(X), logits_of(trained))
    assert fresh.training and torch.equal(logits_of(fresh), before)


def test_one_of_several_networks_must_be_named():
    student, teacher = Net(), Net()
    both = {"student": student.state_dict(), "teacher": teacher.state_dict()}
    flat = prefixed("student.", both["student"]) | prefixed("teacher.", both["teacher"])
    for content in (both, {"state_dict": flat}):
        torch.save(content, "a.pt")
        with pytest.raises(InputError, match=r"student, teacher.*checkpoint_key"):
            load(model=Net(), checkpoint="a.pt")
        chosen = load(model=Net(), checkpoint="a.pt", checkpoint_key="teacher")
        torch.testing.assert_close(chosen(X), logits_of(teacher))


def test_bad_checkpoints_are_explained(tmp_path):
    torch.save(prefixed("net.", Net().state_dict()) | {"scale": torch.ones(1)}, "a.pt")
    with pytest.raises(InputError, match=r"1 unexpected \(scale\).*shape \(head.weight"):
        load(model=Net(classes=3), checkpoint="a.pt")
    (tmp_path / "a.pt").write_text("<html>Not found</html>")
    with pytest.raises(InputError, match="is not a checkpoint"):
        load(model=Net(), checkpoint="a.pt")


def test_a_whole_pickled_model_needs_the_flag():
    torch.save(network := Net(), "a.pt")
    with pytest.raises(InputError, match="allow_pickle"):
        load(checkpoint="a.pt")
    torch.testing.assert_close(load(checkpoint="a.pt", allow_pickle=True)(X), logits_of(network))


@pytest.mark.parametrize(
    ("classes", "finish", "settings"),
    [
        (4, lambda z, h: (z, None), {}),
        (4, lambda z, h: (h, z), {"output_key": 1}),
        (4, lambda z, h: Named(h, z), {}),
        (4, lambda z, h: {"embedding": h, "logits": z}, {}),
        (4, lambda z, h: SimpleNamespace(logits=z), {}),
        (4, lambda z, h: z.softmax(1), {}),
        (4, lambda z, h: z.log_softmax(1), {}),
        (1, lambda z, h: z, {}),
        (1, lambda z, h: z[:, 0].sigmoid(), {}),
    ],
)
def test_any_output_becomes_logits(classes, finish, settings):
    network, data = Net(classes, finish), Data(X)
    network.head.bias.data.fill_(0.5)  # a single logit then looks like a probability
    model, data = load_both(data, model=network, **settings)
    classifier, z = model.classifier, logits_of(network)
    expected = z.softmax(1) if classes > 1 else torch.cat([1 - z.sigmoid(), z.sigmoid()], 1)
    logits, hidden = classifier.with_hidden(X, ["layer2"])
    torch.testing.assert_close(logits.softmax(1), expected)
    assert hidden["layer2"].shape == (40, 6, 4, 4) and data.classes == max(classes, 2)
    assert find_layers(classifier, X)[:2] == ("layer1", "layer2") and not network._forward_hooks
    candidates = CandidateNetwork(classifier, find_block(classifier, X), 2)
    assert candidates(X, torch.zeros(1, 40, dtype=torch.long))[0].shape == logits.shape

    spec = ModelSpec(**json.loads(json.dumps(dataclasses.asdict(model.spec))))
    again = Net(classes, finish)
    again.load_state_dict(spec.weights(classifier))
    assert spec == model.spec and torch.equal(spec.classifier(again)(X), classifier(X))
    assert spec.classifier(again).fingerprint() == classifier.fingerprint()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": Net(4, lambda z, h: (z, h))}, r"0: \[3, 4\], 1: \[3, 6\].*output_key"),
        ({"model": Net(4, lambda z, h: {"a": z}), "output_key": "b"}, "output_key` to one of a"),
        ({"model": Net(4, lambda z, h: z - 9), "outputs": "probabilities"}, "outputs: logits"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(5, 2))}, r"\[3, 8, 8\].*data.size"),
        ({"model": "nowhere.Net"}, "No module named 'nowhere'"),
        ({"model": "torch.nn.Linear"}, "in_features.*init_args"),
        ({"model": "collections.Counter"}, "gives a Counter"),
        ({"model": "net.py"}, "file.py:Name"),
        ({"architecture": "torchvision:resnet19"}, "Did you mean 'resnet1"),
    ],
)
def test_bad_models_are_explained(settings, message):
    with pytest.raises(InputError, match=message):
        load(**settings)


def test_import_paths_and_changed_code(tmp_path):
    code = (
        "from torch import nn\nfrom widths import WIDTH\n"
        "def make(classes): return nn.Sequential(nn.Flatten(), nn.Linear(WIDTH, classes), nn.%s())"
    )
    (tmp_path / "widths.py").write_text("WIDTH = 192")
    (tmp_path / "my_nets.py").write_text(code % "Tanh")
    torch.save(user_network("my_nets:make", {"classes": 5}).state_dict(), "a.pt")
    settings = {"checkpoint": "a.pt", "init_args": {"classes": 5}}
    first, second = (load(model=path, **settings) for path in ("my_nets.make", "my_nets.py:make"))
    assert torch.equal(first(X), second(X)) and first.fingerprint() == second.fingerprint()
    (tmp_path / "my_nets.py").write_text(code % "ELU")
    assert load(model="my_nets.py:make", **settings).fingerprint() != first.fingerprint()


def test_a_networks_code_has_the_hash_that_the_first_release_stored(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0")  # torch's own layers count by it
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    assert load_both(Data(X), model=network)[0].spec.code == "555b91fbfe8c7a37"


@pytest.mark.parametrize("kind", [Net, Rigid])
def test_exported_with_a_static_batch(kind):
    network, data = kind().eval(), Data(X)
    program = torch.export.export(network, (X[:2].clone(),))
    torch.export.save(program, "net.pt2")
    torch.testing.assert_close(load(model=program.module())(X), Net.forward(network, X))
    model, _ = load_both(data, model="net.pt2")
    classifier, x = model.classifier.train(), X[:7].clone().requires_grad_()
    expected = Net.forward(network, x)
    torch.testing.assert_close(classifier(x), expected)
    gradients = [torch.autograd.grad(z[:, 0].sum(), x) for z in (classifier(x), expected)]
    torch.testing.assert_close(*gradients)
    assert find_layers(classifier, X) == (("layer1", "layer2") if kind is Net else ())
    again = user_network("net.pt2")
    again.load_state_dict(model.spec.weights(classifier))
    assert model.spec.classifier(again).fingerprint() == classifier.fingerprint()
    assert classifier.double()(X.double()).dtype == torch.float64


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript():
    network = Net(4, lambda z, h: z.softmax(1)).eval()
    classifier = load(model=torch.jit.trace(network, X))
    torch.testing.assert_close(classifier(X), logits_of(network).log_softmax(1))


def test_exported_in_training_mode():
    torch.export.save(torch.export.export(Net(), (X[:2],)), "net.pt2")
    with pytest.raises(InputError, match=r"model.eval\(\)"):
        load(model="net.pt2")


@pytest.mark.parametrize("name", ["resnet20", "torchvision:squeezenet1_1", "timm:test_resnet"])
def test_named_architectures_take_their_classes_from_the_checkpoint(name):
    x = torch.rand(20, 3, 32, 32)
    network = ModelSpec(name, (3, 32, 32), 7).network().eval()
    torch.save(network.state_dict(), "a.pt")
    model, data = load_both(Data((x, torch.arange(20) % 2)), "a.pt", name)
    classifier, spec = model.classifier, model.spec
    assert data.classes == spec.classes == 7 and (spec.mean is None) == (name == "resnet20")
    torch.testing.assert_close(classifier(x), network(classifier.normalize(x)))
    spec.network().load_state_dict(spec.weights(classifier))
    with pytest.raises(InputError, match="up to 19, but the classifier has 7"):
        load_both(Data((x, torch.arange(20))), "a.pt", name)


def test_published_weights_bring_their_preprocessing(tmp_path, monkeypatch):
    published = models.squeezenet1_1().eval()
    weights = models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: published.state_dict())
    noise = np.random.default_rng(0).integers(256, size=(10, 30, 41, 3), dtype=np.uint8)
    pictures = [Image.fromarray(pixels).resize((410, 300)) for pixels in noise]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.bmp")
    model, data = load_both(Data(tmp_path), architecture="torchvision:squeezenet1_1")
    x = model.classifier.normalize(data["test"].batch(slice(1)).images)
    picture = pictures[data["test"].ids[0]]
    torch.testing.assert_close(x[0], weights.transforms()(picture), rtol=0, atol=0.02)
    assert data["test"].labels[0] == published(x).argmax()


@pytest.mark.parametrize("name", [None, "timm:hf-hub:a/b", "timm:local-dir:a", "os:system"])
def test_a_spec_names_registries_only(name):
    with pytest.raises(InputError, match=r"Unknown|--model"):
        ModelSpec(name, (3, 8, 8), 2).network()


def test_timm_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        load(architecture="timm/resnet18")


def test_accuracy_near_chance_stops():
    labels = torch.arange(300) % 3
    x = nn.functional.one_hot(labels)[..., None, None].float().expand(-1, -1, 4, 4)
    model = nn.Sequential(OrderedDict(pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten()))

    def accuracy(labels, **settings):
        data = Data((x / 2 + torch.rand(x.shape) / 10, labels), calibration=0.5)
        loaded, splits = load_both(data, model=model, **settings)
        return check_accuracy(ModelConfig(model=model, **settings), loaded.classifier, splits)

    assert accuracy(labels) == 1
    assert accuracy((labels + 1) % 3, min_accuracy=0) == 0
    with pytest.raises(InputError, match=r"for 0 it predicts 2.*class_names"):
        accuracy((labels + 1) % 3)
    with pytest.raises(
        InputError, match=r"near chance.*`mean`.*class_names"
    ):  # always the class that has 90%
        accuracy((torch.arange(300) < 30).long(), mean=[-9, 0, 0])


def test_settings_say_whether_they_name_weights():
    assert not ModelConfig(architecture="resnet20").given and ModelConfig(model=Net()).given
    assert json.dumps(ModelConfig(model=Net()).describe()).count("<Net>") == 1
