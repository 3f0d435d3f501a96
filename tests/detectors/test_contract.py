"""What every detector promises."""

import copy

import pytest
import safetensors.torch
import torch
from sklearn.ensemble import ExtraTreesClassifier

from advjury import detectors
from advjury.detectors import Detector
from advjury.detectors.shallow import shallow_network
from advjury.errors import InputError, NotFittedError
from advjury.networks import Inpainter
from advjury.networks.candidates import CandidateNetwork
from advjury.networks.denoiser import Denoiser
from advjury.support.storage import fingerprint
from tests.detectors.support import tiny_problem


def jittered(network):
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return network


MAKERS = {
    "custom-function": lambda *_: detectors.Custom(lambda x: x.std((1, 2, 3)), "higher"),
    "custom-estimator": lambda *_: detectors.Custom(ExtraTreesClassifier(3), "higher", "logits"),
    "dss": lambda _, channels, __: detectors.DSS(Inpainter(channels, 4, 2), loops=2),
    "eps": lambda _, channels, __: detectors.EPS(Denoiser(channels, 4), steps=2, kernel_steps=2),
    "fs": lambda *_: detectors.FeatureSqueezing(nlm_window=3),
    "fs-zoom": lambda *_: detectors.FeatureSqueezing(["zoom"]),
    "jtla": lambda *_: detectors.JTLA(),
    "kdbu": lambda *_: detectors.KDBU(),
    "libre": lambda model, *_: detectors.LiBRe(jittered(CandidateNetwork(model, "second", 3))),
    "lid": lambda *_: detectors.LID(),
    "mahalanobis": lambda *_: detectors.Mahalanobis(),
    "mahalanobis-step": lambda *_: detectors.Mahalanobis(step=0.01),
    "margin": lambda *_: detectors.Margin(),
    "mottle": lambda *_: detectors.Mottle(),
    "nss": lambda *_: detectors.NSS(),
    "witness": lambda model, *_: detectors.Witness(jittered(copy.deepcopy(model.model))),
    "shallow": lambda _, __, classes: detectors.Shallow(jittered(shallow_network(classes, 8))),
}
every_detector = pytest.mark.parametrize("name", MAKERS)


def fitted(detector, classifier, x, y):
    """Fit on the first 40 images; return the other 20 as queries, half of them with noise."""
    if detector.reference_split:
        detector.fit_reference(classifier, x[:40], y[:40], batch_size=16)
    adversarial = torch.arange(20, device=x.device) >= 10
    queries = torch.where(adversarial[:, None, None, None], (x[40:] + x[:20]).clamp(0, 1), x[40:])
    features = detector.features(classifier, queries)
    detector.fit(features, adversarial).calibrate(features, adversarial)
    return queries


def test_the_contract_covers_every_exported_detector():
    classifier, _, _ = tiny_problem()
    exported = {getattr(detectors, name) for name in detectors.__all__}
    members = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, Detector)}
    uncovered = members - {type(make(classifier, 3, 3)) for make in MAKERS.values()}
    # Fusions need members, and the opinion one size of image. They have tests of their own.
    assert {kind.__name__ for kind in uncovered} <= {"Detector", "Fusion", "Novelty", "Opinion"}


@every_detector
@pytest.mark.parametrize(("shape", "classes"), [((1, 9, 7), 2), ((3, 8, 11), 50)])
def test_contract(name, shape, classes):
    classifier, x, y = tiny_problem(shape, classes)
    weights, logits, originals = classifier.fingerprint(), classifier(x), x.clone()
    detector = MAKERS[name](classifier, shape[0], classes)
    with pytest.raises(NotFittedError):
        detector.probability(detector.features(classifier, x[:2]))
    generator = torch.get_rng_state()

    with torch.inference_mode():
        queries = fitted(detector, classifier, x, y)
        features = detector.features(classifier, queries)
        probabilities = detector.probability(features)
    assert features.isfinite().all() and probabilities.unique().numel() > 1
    assert probabilities.dtype == torch.float64 and probabilities.shape == (20,)
    assert torch.equal(torch.get_rng_state(), generator)

    for rows in ([3], [17, 0, 9]):
        alone = detector.features(classifier, queries[rows])
        torch.testing.assert_close(alone, features[rows], atol=2e-3, rtol=1e-3)
    flat = torch.stack([torch.full(shape, value) for value in (0.0, 0.5, 1.0)])
    assert detector.train()(classifier, flat).isfinite().all()
    assert not any(module.training for module in detector.modules())

    stored = safetensors.torch.save({k: v.contiguous() for k, v in detector.state_dict().items()})
    fresh = MAKERS[name](classifier, shape[0], classes)
    fresh.load_state_dict(safetensors.torch.load(stored))
    torch.testing.assert_close(
        fresh.probability(fresh.features(classifier, queries)), probabilities
    )

    assert classifier.fingerprint() == weights and torch.equal(classifier(x), logits)
    assert torch.equal(x, originals)
    assert not any(module._forward_hooks for module in classifier.modules())
    assert all(weight.grad is None for weight in classifier.parameters())


@every_detector
def test_tensors_are_made_on_the_inputs_device(name, placement):
    device, default = placement
    classifier, x, y = tiny_problem()
    detector = MAKERS[name](classifier, 3, 3)
    plain = copy.deepcopy(detector)
    expected = plain(classifier, fitted(plain, classifier, x, y))
    detector.to(device)
    classifier, x, y = classifier.to(device), x.to(device), y.to(device)
    with torch.device(default):
        scores = detector(classifier, fitted(detector, classifier, x, y))
    assert scores.device == x.device
    tolerance = 0 if device == "cpu" else 0.05 * float(expected.abs().max())
    torch.testing.assert_close(scores.cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", sorted(MAKERS.keys() - {"jtla", "custom-estimator"}))
def test_scores_have_finite_gradients(name):
    classifier, x, y = tiny_problem()
    detector = MAKERS[name](classifier, 3, 3)
    queries = fitted(detector, classifier, x, y)
    queries[0] = 0
    (gradient,) = torch.autograd.grad(detector(classifier, queries.requires_grad_()).sum(), queries)
    assert gradient.isfinite().all() and gradient.any()
    (alone,) = torch.autograd.grad(detector(classifier, queries[1:3]).sum(), queries)
    torch.testing.assert_close(alone[1:3], gradient[1:3], atol=1e-3 * gradient.abs().max(), rtol=0)


@pytest.mark.parametrize("name", ["kdbu", "eps"])
def test_draws_change_only_when_asked(name):
    classifier, x, y = tiny_problem()
    detector = MAKERS[name](classifier, 3, 3)
    queries = fitted(detector, classifier, x, y)
    before, state = detector(classifier, queries), fingerprint(detector.state_dict())
    assert not torch.equal(detector.redraw()(classifier, queries), before)
    assert fingerprint(detector.state_dict()) == state
    assert torch.equal(detector.redraw(0)(classifier, queries), before)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (detectors.FeatureSqueezing, {"squeezers": ["medain"]}),
        (detectors.FeatureSqueezing, {"nlm_window": 4}),
        (detectors.JTLA, {"combine": "sum"}),
        (detectors.KDBU, {"dropout": 1}),
        (detectors.LID, {"neighbours": 1}),
        (detectors.Mahalanobis, {"layers": "first"}),
        (detectors.Margin, {"top": -1}),
        (detectors.NSS, {"head": "tree"}),
    ],
)
def test_bad_settings_are_named(kind, settings):
    with pytest.raises(InputError, match=next(iter(settings)).rstrip("s")):
        kind(**settings)
