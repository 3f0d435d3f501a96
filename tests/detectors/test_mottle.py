"""Mottle and the zoom squeezer, against SciPy and NumPy."""

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import ndimage
from torch import nn

import advjury
from advjury.detectors import FeatureSqueezing, Mottle
from advjury.guard.export import export


def photos(count=6, side=96):
    """Smooth pictures whose channels show the same scene, each in its own strength."""
    scene = ndimage.gaussian_filter(torch.randn(count, 1, side, side).numpy(), (0, 0, 3, 3))
    return (0.5 + torch.from_numpy(scene) * torch.rand(count, 3, 1, 1)).clamp(0, 1)


def calmest(image, sigmas):
    def detail(planes):
        sharp, soft = (
            ndimage.gaussian_filter(planes, (0, s, s), mode="constant", radius=int(4 * s - 1e-9))
            for s in sigmas
        )
        return np.stack([sharp, soft])

    impulse = np.pad(np.ones((1, 1, 1)), ((0, 0), (20, 20), (20, 20)))
    gain = np.linalg.norm(np.subtract(*detail(impulse)))
    band = np.subtract(*detail(255 * image) / detail(np.ones_like(image)))[:, 2::4, 2::4] / gain
    windows = band.reshape(len(band), 4, 4, 3, 4).transpose(1, 3, 0, 2, 4).reshape(12, -1, 16)
    covariances = windows @ windows.transpose(0, 2, 1) / 16 + np.eye(len(band)) / 12
    return np.sort(1 / np.linalg.inv(covariances).trace(0, 1, 2))[:3].mean()


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_score_is_that_of_scipys_filters_and_numpys_inverse(channels):
    x = torch.rand(2, channels, 64, 48)
    images = x.double().numpy()
    expected = [np.arcsinh(calmest(i, (2, 4)) - 2 * calmest(i, (0.3, 1))) for i in images]
    assert Mottle()(nn.Flatten(), x).tolist() == pytest.approx(expected, abs=1e-4)


def test_blotches_of_colour_raise_the_score_and_white_noise_does_not():
    x = photos()
    blotches = ndimage.gaussian_filter(torch.randn_like(x).numpy(), (0, 0, 2, 2))
    clean, noisy, blotchy = (
        Mottle()(nn.Flatten(), (x + change).clamp(0, 1))
        for change in (0, 8 / 255 * torch.randn_like(x), 4 / 255 * torch.tensor(blotches).sign())
    )
    assert noisy.max() < clean.max() + 0.5 < blotchy.min() - 2


def test_zoom_enlarges_about_the_centre_as_scipy_does():
    x, shown = torch.rand(1, 2, 21, 30), []
    model = nn.Flatten()
    model.register_forward_pre_hook(lambda _, inputs: shown.append(inputs[0]))
    FeatureSqueezing(["zoom"]).features(lambda images: model(images), x)
    scales, centre = np.array([1, 1 / 1.1, 1 / 1.1]), np.array([0, 10, 14.5])
    expected = ndimage.affine_transform(x[0].numpy(), scales, centre * (1 - scales), order=1)
    np.testing.assert_allclose(shown[-1][0], expected, atol=1e-5)


@pytest.mark.slow
def test_a_guard_with_both_is_exported(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    x = (255 * photos(120, 40)).round() / 255
    settings = {
        "data": {"source": (x, model(x).argmax(1))},
        "detectors": {"fs": {"squeezers": ["zoom"]}, "veto": {"members": ["fs", "mottle"]}},
        "guard": {"detector": "veto", "images": 5},
        "fitting": False,
        "suites": False,
    }
    advjury.run(settings, model=model, out=tmp_path / "run")
    guard, queries = advjury.Guard.load(tmp_path / "run", model=model), torch.rand(3, 3, 40, 40)
    for name in ("guard.pt2", "guard.onnx"):
        export(guard, tmp_path / name)
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    (score,) = session.run(["score"], {session.get_inputs()[0].name: queries.numpy()})
    np.testing.assert_allclose(score, guard(queries).score, rtol=1e-3, atol=1e-3)
