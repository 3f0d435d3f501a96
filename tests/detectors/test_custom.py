"""Other people's detectors."""

import numpy as np
import pytest
import torch
from sklearn.covariance import EmpiricalCovariance
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

import advjury
from advjury.datamodules import Data
from advjury.detectors import Custom
from advjury.errors import InputError
from advjury.support.settings import build
from tests.attacks.models import central_images, hidden, labelled
from tests.detectors.support import tiny_problem

SOURCE = """
SCALE = {scale}

def helper(x):
    return x.{reduction}((1, 2, 3))

def score(x):
    return SCALE * helper(x).numpy()
"""


def test_a_function_in_a_file_and_its_fingerprint(tmp_path):
    def made(scale=2, reduction="mean"):
        (tmp_path / "mine.py").write_text(SOURCE.format(scale=scale, reduction=reduction))
        return build(
            Custom, {"detector": f"{tmp_path}/mine.py:score", "direction": "lower"}, "mine"
        )

    classifier, x, _ = tiny_problem()
    torch.testing.assert_close(made()(classifier, x).float(), -2 * x.mean((1, 2, 3)))
    assert made().fingerprint() == made().fingerprint()
    assert len({d.fingerprint() for d in (made(), made(scale=3), made(reduction="amax"))}) == 3


def test_a_module_by_import_path_keeps_its_weights_in_the_state(tmp_path):
    classifier, x, _ = tiny_problem()
    layer = nn.Linear(3, 1)
    torch.save(layer.state_dict(), tmp_path / "weights.pt")
    settings = ("torch.nn.Linear", "higher", "logits", {"in_features": 3, "out_features": 1})
    loaded, fresh = Custom(*settings, weights=str(tmp_path / "weights.pt")), Custom(*settings)
    torch.testing.assert_close(loaded(classifier, x).float(), layer(classifier(x))[:, 0])
    assert Custom(*settings).fingerprint() == fresh.fingerprint() != loaded.fingerprint()
    fresh.load_state_dict(loaded.state_dict())
    assert fresh.fingerprint() == loaded.fingerprint()
    assert Custom(layer, "higher", "logits").fingerprint() == loaded.fingerprint()
    assert layer.training and layer.weight.requires_grad


def test_a_detector_may_take_gradients_under_inference_mode():
    def steepness(classifier, x):
        (gradient,) = torch.autograd.grad(classifier(x.requires_grad_()).amax(1).sum(), x)
        return gradient.flatten(1).norm(dim=1)

    classifier, x, _ = tiny_problem()
    with torch.inference_mode():
        scores = Custom(steepness, "higher", "both")(classifier, x.clone())
    torch.testing.assert_close(scores.float(), steepness(classifier, x))


@pytest.mark.parametrize("supervised", [True, False])
def test_an_unfitted_estimator_is_fitted(supervised):
    x, y = torch.randn(60, 3).double(), torch.arange(60) < 20
    x[y] += 3
    if supervised:
        detector = Custom(LogisticRegression, "higher", "logits")
        expected = LogisticRegression().fit(x, y).decision_function(x)
    else:
        detector = Custom(IsolationForest(n_estimators=10), "lower", "logits")
        expected = -IsolationForest(n_estimators=10, random_state=0).fit(x[~y]).decision_function(x)
    assert np.corrcoef(detector.fit(x, y).score(x), expected)[0, 1] > 1 - 1e-9


def test_a_wrong_direction_is_not_flipped():
    x, y = torch.randn(60, 3).double(), torch.arange(60) < 20
    x[y] += 3
    scores = Custom(LogisticRegression, "lower", "logits").fit(x, y).score(x)
    assert scores[y].mean() < scores[~y].mean()


def test_a_fitted_estimator_is_used_as_it_is():
    classifier, x, y = tiny_problem()
    logits = classifier(x).numpy()
    forests = [RandomForestClassifier(3, random_state=0).fit(logits, y == c) for c in (0, 0, 1)]
    detector, same, other = (Custom(forest, "higher", "logits") for forest in forests)
    detector.fit(detector.features(classifier, x), y == 2)
    np.testing.assert_allclose(detector(classifier, x), forests[0].predict_proba(logits)[:, 1])
    assert detector.fingerprint() == same.fingerprint() != other.fingerprint()


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (lambda x: x.mean(), "one score for each"),
        (lambda x: x.mean((2, 3)), r"shape \[60, 3\]"),
        (lambda x: x.mean((1, 2, 3)) / 0, "NaN or infinity"),
        (lambda x: {"score": x}, "not dict"),
        ("no_such_module.score", "Cannot import"),
        ("torch.nn:Nothing", "has no 'Nothing'"),
        ("missing.py:score", "no file"),
        ("torch.nn.Linear", "init_args"),
        (3, "must be a function"),
    ],
)
def test_mistakes_are_explained(detector, message):
    classifier, x, _ = tiny_problem()
    with pytest.raises(InputError, match=message):
        Custom(detector, "higher")(classifier, x)


NAIVE = """
import torch
from advjury.detectors import Detector

class Nearest(Detector):
    reference_split = "reference"

    def __init__(self, k=1):
        super().__init__()
        self.k, self.bank = k, None

    def reference(self, seen, labels):
        return {"z": seen.features}

    def prepare(self, rows, labels):
        self.bank = rows["z"]

    def extract(self, seen):
        return torch.cdist(seen.features, self.bank).kthvalue(self.k).values
"""


def test_scikit_learn_gets_the_embeddings():
    model, x = hidden(), central_images(50)
    z = model[:3](x).detach().double().numpy()
    fitted = EmpiricalCovariance().fit(z)
    found = Custom(
        lambda embeddings: fitted.mahalanobis(embeddings.numpy()), "higher", input="features"
    )(model, x)
    assert found.tolist() == pytest.approx(fitted.mahalanobis(z), rel=1e-4)


def test_a_detector_as_first_written_reaches_a_guard(tmp_path):
    (tmp_path / "mine.py").write_text(NAIVE)
    model, path = hidden(), f"{tmp_path}/mine.py:Nearest"
    data = {
        "source": labelled(model),
        "held_out": 400,
        "fit": 60,
        "calibration": 60,
        "reference": 60,
    }
    suite = {"groups": {"g": {"attack": "fgsm", "eps": 0.1}}}
    forest = {"detector": "sklearn.svm.OneClassSVM", "direction": "lower", "input": "features"}
    settings = {
        "detectors": {"knn": {"detector": path, "k": 3, "direction": "higher"}, "svm": forest}
    }
    settings |= {"fitting": suite, "suites": {"one": suite}, "guard": {"detector": "knn"}}
    first, again = (
        advjury.run(settings, model=model, data=data, out=tmp_path / "run") for _ in "12"
    )
    assert first == again and min(row["auroc"] for row in first) > 0.7
    x, bank = central_images(5), Data(**data)["reference"].floats
    expected = torch.cdist(model[:3](x), model[:3](bank)).kthvalue(3).values
    guard = advjury.Guard.load(tmp_path / "run", model, {"knn": path})
    torch.testing.assert_close(guard(x).score.float(), expected, atol=1e-3, rtol=0)
