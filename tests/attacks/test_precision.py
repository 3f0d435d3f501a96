"""Searches in float16, judged in float32."""

import warnings

import pytest
import torch
from torch import nn

from advjury import Classifier
from advjury.attacks import APGD, BIM, FAB, PGD, CarliniWagner, DeepFool, Group, norms
from advjury.datamodules.cache import AttackCache
from advjury.errors import InputError
from advjury.networks.agreement import FallbackWarning
from tests.attacks.models import batch_for, central_images, linear, predictions, small_cnn
from tests.attacks.test_contract import BUILT_IN, assert_valid, each, images

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


class Changed(nn.Module):
    """A linear model, with `change` applied to the images that it gets in float16."""

    def __init__(self, change):
        super().__init__()
        self.inner, self.change = linear(), change

    def forward(self, x):
        return self.inner(self.change(x) if x.dtype == torch.half else x)


def refuse(x):
    raise RuntimeError("no kernel for Half")


@each(BUILT_IN)
@each_device
@pytest.mark.filterwarnings("error")
def test_is_as_strong_as_float32(attack, device):
    model, x = small_cnn().to(device), images(24).to(device)
    y, halves = predictions(model, x), []
    model[0].register_forward_hook(
        lambda module, inputs, out: halves.append(out.dtype == torch.half)
    )
    exact = attack(Classifier(model, precision="float32"), x, y)
    assert not any(halves)
    found = attack(Classifier(model, precision="float16"), x, y)
    assert_valid(attack, found, x)
    assert any(halves)
    assert (predictions(model, found) != y).sum() >= (predictions(model, exact) != y).sum() - 2


@pytest.mark.parametrize(
    "attack", [DeepFool(overshoot=0), FAB(norm="2", steps=20), CarliniWagner(steps=60, rounds=4)]
)
@each_device
def test_reaches_a_linear_models_nearest_boundary(attack, device):
    model, x = linear().to(device), central_images(16, 0.1).to(device)
    y, layer = predictions(model, x), model[1]
    gaps = model(x).gather(1, y[:, None]) - model(x)
    nearest = (gaps / (layer.weight[y][:, None] - layer.weight).norm(dim=2)).nan_to_num(9).amin(1)
    found = attack(Classifier(model, precision="float16"), x, y)
    assert (predictions(model, found) != y).all()
    assert (norms.size(found - x, "2") / nearest).median().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("attack", [DeepFool(overshoot=0), APGD(norm="2", eps=0.3, steps=10)])
def test_a_success_that_float32_denies_is_mended(attack):
    """In float16 this model exaggerates small changes, so the search stops halfway."""
    x = central_images(1, 0.01).repeat(4, 1, 1, 1)
    model = Changed(lambda z: torch.where((z - x[0]).abs().amax() < 0.2, 2 * z - x[0], z).half())
    y = predictions(model, x)
    classifier = Classifier(model, precision="float16")
    assert classifier.searcher(x).precision == "float16"
    assert (predictions(model, attack(classifier, x, y)) != y).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x * 1e3 * 1e3, "it overflows"),
        (lambda x: x.flip(3), "its logits differ"),
        (lambda x: 2 * x.detach() - x, "its gradients differ"),
        (refuse, "no kernel for Half"),
    ],
)
@each_device
def test_an_unsound_model_falls_back_with_one_warning(change, cause, device):
    model, x = Changed(change).to(device), central_images().to(device)
    y, attack = predictions(model, x), PGD(norm="2", eps=0.5)
    classifier, slower = Classifier(model, precision="float16"), "tf32" if x.is_cuda else "float32"
    with pytest.warns(FallbackWarning, match=f"float16: {cause}.*search in {slower}") as said:
        found = [attack(classifier, x, y) for _ in range(2)]
    assert len(said) == 1
    assert torch.equal(found[1], attack(Classifier(model, precision=slower), x, y))


@pytest.mark.parametrize("name", ["pgd-2", "square-inf", "cw"])
def test_images_that_overflow_are_searched_in_float32(name):
    def change(x):  # only dark images, which the probe's noise is not
        return x * torch.where(x.mean((1, 2, 3), keepdim=True) < 0.3, torch.inf, 1).half()

    model, x, attack = Changed(change), central_images(4), BUILT_IN[name]
    x[:2] = (x[:2] - 0.45).clamp(min=0)
    y = predictions(model, x)
    with pytest.warns(FallbackWarning, match="some images"):
        found = attack.run(Classifier(model, precision="float16"), x, y)
    assert not found.stalled.any()
    torch.testing.assert_close(found.images[:2], attack(model, x[:2], y[:2]), atol=0.02, rtol=0)


@pytest.mark.parametrize("loss", ["dlr", "targeted"])
@pytest.mark.filterwarnings("error")
def test_dlr_does_not_overflow_near_a_tie(loss):
    model, x = small_cnn(classes=10), images(500)
    y, attack = predictions(model, x), APGD(eps=0.02, steps=8, loss=loss, targets=1)
    rough, exact = (
        (predictions(model, attack(Classifier(model, precision=precision), x, y)) != y)
        .float()
        .mean()
        for precision in ("float16", "float32")
    )
    assert abs(rough - exact) <= 0.02


def test_kl_leaves_the_clean_image_on_the_right_side():
    model, x = linear(), central_images(32, 0.1)
    batch = batch_for(model, 32)
    batch.images, batch.labels = x, predictions(model, x)
    group = Group("g", {loss: BIM(eps=0.1, loss=loss) for loss in ("kl", "fr")})
    assert group.attack(Classifier(model, precision="float16"), batch).fooled.all()


def test_auto_is_float32_on_a_cpu_and_only_others_enter_the_caches_key(tmp_path):
    model, group = small_cnn(), Group("g", {"pgd": PGD(norm="2", eps=0.5)})
    counts = []
    for precision in ("auto", "float32", "tf32", "float16"):
        AttackCache([tmp_path], Classifier(model, precision=precision)).attack(
            group, batch_for(model), noise=False
        )
        counts.append(len(list(tmp_path.rglob("*.safetensors"))))
    assert counts == [1, 1, 1, 2]


def test_a_function_cannot_be_halved_and_says_so():
    model, x = linear(), central_images()
    with warnings.catch_warnings(action="error"):
        assert not Classifier(model.forward).searcher(x).rough
    with pytest.warns(FallbackWarning, match="cannot be copied"):
        assert not Classifier(model.forward, precision="float16").searcher(x).rough
    with pytest.raises(InputError, match="float16"):
        Classifier(model, precision="bfloat16")
