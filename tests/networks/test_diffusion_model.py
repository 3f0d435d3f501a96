"""Pretrained diffusion models, against diffusers' own scheduler. Importing that library is slow."""

import json
import shutil
import sys

import pytest
import torch

import advjury
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.experiment.config.layers import read_experiment
from advjury.experiment.config.read import read_config
from advjury.networks import DiffusionModel, diffusion_model
from advjury.networks.diffusion_model import PublishedDiffusion
from advjury.tables import ScoreTable
from tests.helpers import write_shapes

SHAPE = (3, 16, 16)


def tiny_pipeline(**schedule):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=SHAPE[1],
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=2,
    )
    return DDPMPipeline(unet.eval(), DDPMScheduler(**schedule))


@pytest.fixture
def folder(tmp_path):
    tiny_pipeline().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def labels_at(scheduler, steps):
    """The labels 999·t at which ∫β dt = 9.95 t² + 0.1 t reaches these steps' −log ᾱ."""
    exponent = -(1 - scheduler.betas.double()).cumprod(0)[steps].log()
    return (999 * ((0.01 + 4 * 9.95 * exponent).sqrt() - 0.1) / 19.9).float()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match="pip install diffusers"):
        DiffusionModel.load("google/ddpm-cifar10-32")


def read(*changes):
    settings = read_experiment("smoke", (), ["detectors=[eps]", *changes])
    return read_config("smoke", settings)


def test_a_named_model_is_not_trained_and_knows_every_time():
    config = read("score_network={architecture: a/b, epochs: 3}", "detectors.eps.steps=50")
    assert not config.trainings["score_network"].trains
    assert config.describe()["score_network"] == {"architecture": "a/b", "precision": "auto"}
    with pytest.raises(InputError, match="not both"):
        read("score_network={architecture: a/b, checkpoint: eps.ckpt}")


def test_passes_enter_a_key_only_if_they_are_set():
    assert "passes" not in read().detectors.entries["eps"].described
    assert read("detectors.eps.passes=4").detectors.entries["eps"].described["passes"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule", [{}, {"beta_schedule": "squaredcos_cap_v2"}, {"num_train_timesteps": 300}]
)
def test_a_time_becomes_the_step_with_the_same_noise(tmp_path, schedule, placement):
    pipeline, (device, default) = tiny_pipeline(**schedule), placement
    pipeline.save_pretrained(tmp_path)
    x, steps = torch.randn(4, *SHAPE), torch.tensor([0, 1, 7, 19])
    expected = pipeline.unet(x, steps).sample
    model, labels = DiffusionModel.load(str(tmp_path)), labels_at(pipeline.scheduler, steps)
    with torch.device(default):
        found = model.to(device)(x.to(device), labels.to(device))
    torch.testing.assert_close(found.cpu(), expected, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_fainter_noise_than_the_model_knows_gets_its_first_steps_score():
    pipeline = tiny_pipeline(beta_start=0.01)
    model, x = DiffusionModel(pipeline.unet, pipeline.scheduler.betas), torch.randn(1, *SHAPE)
    sigma = 1.0995e-4**0.5  # at t = 0.001
    expected = pipeline.unet(x, 0).sample / 0.01**0.5
    torch.testing.assert_close(model(x, torch.tensor([0.999])) / sigma, expected, atol=1e-2, rtol=0)


@pytest.mark.slow
def test_bfloat16_needs_a_probe_enters_the_key_and_leaves_gradients_exact(folder, monkeypatch):
    monkeypatch.setattr(diffusion_model, "has_bfloat16_instructions", lambda: True)
    settings = PublishedDiffusion(str(folder))
    rough, exact = settings.load(SHAPE, on_cpu=True), settings.load(SHAPE, on_cpu=False)
    assert (rough.precision, exact.precision) == ("bfloat16", "float32")
    assert rough.fingerprint() != exact.fingerprint()
    asked = PublishedDiffusion(str(shutil.copytree(folder, folder.with_name("copy"))), "float32")
    assert asked.load(SHAPE, on_cpu=True).fingerprint() == exact.fingerprint()

    x = torch.randn(2, *SHAPE, requires_grad=True)
    steps = torch.tensor([3, 9])
    outputs = rough(x, labels_at(tiny_pipeline().scheduler, steps)), exact.unet(x, steps).sample
    gradients = [torch.autograd.grad(each.square().sum(), x)[0] for each in outputs]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)

    exact.unet.conv_out.register_forward_hook(lambda _, __, noise: noise + 1000 - 1000)
    exact.try_bfloat16(SHAPE)
    assert exact.precision == "float32"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}, "predicts the"),
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "unconditional"),
        ("unet/config.json", {"attn_norm_num_groups": 2, "layers_per_block": 2}, "lacks \\d+ of"),
        ("unet/config.json", {"sample_size": 32}, r"\[3, 32, 32\], but these are \[3, 16, 16\]"),
        ("scheduler/scheduler_config.json", None, "Save its scheduler"),
        ("unet/config.json", None, "needs a config.json"),
    ],
)
def test_an_unsuitable_model_is_refused(folder, file, changes, message):
    path = folder / file
    if changes:
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        PublishedDiffusion(str(folder)).load(SHAPE, on_cpu=False)


@pytest.mark.slow
def test_pickled_weights_are_not_opened(folder, monkeypatch):
    next(folder.glob("unet/*.safetensors")).rename(folder / "unet/diffusion_pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))
    with pytest.raises(InputError, match="weights as safetensors"):
        DiffusionModel.load(str(folder))


@pytest.mark.slow
def test_an_unreachable_hub_gets_a_short_message(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="Check the name and the network") as refusal:
        DiffusionModel.load("google/ddpm-cifar10-32")
    assert len(str(refusal.value)) < 400


@pytest.mark.slow
def test_a_runs_guard_holds_the_model(folder, tmp_path):
    source = write_shapes(tmp_path / "shapes.npz", size=SHAPE[1:])
    data = {"source": source, "fit": 4, "calibration": 20, "reference": 8, "test": 10}
    groups = {"fgsm": {"attack": "fgsm", "eps": 0.3}}
    settings = {
        "data": data,
        "classifier": {"architecture": "lenet", "epochs": 1, "min_accuracy": 0},
        "score_network": {"architecture": str(folder), "precision": "float32"},
        "detectors": {"eps": {"passes": 2, "kernel_steps": 2}},
        "fitting": False,
        "suites": {"mead": {"groups": groups}},
        "trainer": {"accelerator": "cpu"},
    }
    advjury.run(settings, out=tmp_path / "run")
    shutil.rmtree(folder)
    table = ScoreTable.load(tmp_path / "run/scores/mead/fgsm/scores.safetensors")
    images = Data(**data)["test"]
    verdict = advjury.Guard.load(tmp_path / "run/guard")(images.batch(images.ids.argsort()).images)
    torch.testing.assert_close(verdict.score.double(), table.values["eps"][:, 0], atol=1e-4, rtol=0)
    assert str(tmp_path) not in (tmp_path / "run/guard/guard.json").read_text()


@pytest.mark.slow
def test_the_published_model_finds_the_noise_that_its_scheduler_adds():
    from diffusers import DDPMScheduler
    from sklearn.datasets import load_sample_image

    name = "google/ddpm-cifar10-32"
    try:
        model = DiffusionModel.load(name)
    except InputError as error:
        if "Check the name and the network" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255
    x = torch.nn.functional.interpolate(photo, (32, 32), mode="area").expand(2, -1, -1, -1)
    scheduler, steps = DDPMScheduler.from_pretrained(name), torch.tensor([4, 19])
    noise = torch.randn_like(x)
    noisy, labels = scheduler.add_noise(2 * x - 1, noise, steps), labels_at(scheduler, steps)
    ours = diffusion_model.diffuse(x, labels / 999, noise)
    torch.testing.assert_close(ours, noisy, atol=1e-4, rtol=0)
    found = model(ours, labels)
    torch.testing.assert_close(found, model.unet(noisy, steps).sample, atol=1e-2, rtol=0)
    assert (found - noise).square().mean() < 0.6  # predicting no noise gives 1
