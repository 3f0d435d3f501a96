"""Each method against an independent computation."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, optimize, signal, special, stats
from scipy.spatial import distance
from sklearn.covariance import EmpiricalCovariance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import KernelDensity
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from torch import nn

from advjury.detectors import (
    DSS,
    EPS,
    JTLA,
    KDBU,
    LID,
    NSS,
    FeatureSqueezing,
    Fusion,
    LiBRe,
    Mahalanobis,
    Margin,
    squeezing,
)
from advjury.detectors.eps_kernel import DeepKernel
from advjury.detectors.heads import Logistic
from advjury.detectors.svm import SVM
from advjury.networks import Inpainter
from advjury.networks.candidates import CandidateNetwork
from advjury.networks.inpainter import PartialConv2d
from advjury.support.randomness import Draws
from tests.detectors.support import tiny_problem, vectors


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def as_images(rows):
    """Images whose pixels are the logits of the classifier `nn.Flatten()`."""
    return torch.tensor(rows)[:, None, None]


def test_margin():
    features = Margin().features(nn.Flatten(), as_images([[0.25, 1.0, 0.5]]))
    close(features, [[math.log(2), 1.0, 0.5, 0.25]])


def test_nss_matches_scipy():
    def rho(shape):
        return special.gamma(2 / shape) ** 2 / special.gamma(1 / shape) / special.gamma(3 / shape)

    def fit(v):
        left, right = np.mean(v[v < 0] ** 2), np.mean(v[v >= 0] ** 2)
        g = math.sqrt(left / right)
        ratio = np.abs(v).mean() ** 2 / np.mean(v**2) * (g**3 + 1) * (g + 1) / (g**2 + 1) ** 2
        shape = 10 if ratio > rho(10) else optimize.brentq(lambda a: rho(a) - ratio, 0.2, 10)
        return [shape, (right**0.5 - left**0.5) * rho(shape) ** 0.5, left, right]

    x = torch.rand(2, 3, 20, 17) ** 3
    x[1, :, :8] = 0
    bell = signal.windows.gaussian(7, 7 / 6)
    window = np.outer(bell, bell) / bell.sum() ** 2
    for image, features in zip(x.double().numpy(), NSS().features(nn.Flatten(), x), strict=True):
        grey = np.tensordot([0.2125, 0.7154, 0.0721], image, 1)
        mean, power = (signal.convolve2d(v, window, "same") for v in (grey, grey**2))
        m = (grey - mean) / (np.sqrt(np.abs(power - mean**2)) + 1 / 255)
        expected = [
            fit(m)[0],
            np.mean(fit(m)[2:]),
            *fit(m[:, 1:] * m[:, :-1]),
            *fit(m[1:] * m[:-1]),
        ]
        close(features, [*expected, *fit(m[1:, 1:] * m[:-1, :-1]), *fit(m[1:, :-1] * m[:-1, 1:])])


@pytest.fixture
def examples():
    y = torch.arange(120) < 40
    return (torch.randn(120, 4) + y[:, None]).double() * torch.tensor([1, 10, 100, 0.1]), y


@pytest.mark.parametrize("fused", [False, True])
def test_logistic_head_matches_scikit_learn(examples, fused):
    x, y = examples
    head = Fusion({"nss": NSS()}, "logistic", c=0.3).head if fused else Logistic(0.3)
    head.fit(x, y)
    regression = LogisticRegression(C=0.3, class_weight="balanced", tol=1e-10)
    close(head(x), make_pipeline(StandardScaler(), regression).fit(x, y).decision_function(x))


def test_svm_head_is_a_rising_line_of_scikit_learns_decision(examples):
    head, (x, y) = SVM(), examples
    head.fit(x, y)
    machine = SVC(C=10, kernel="sigmoid", gamma=0.01, class_weight="balanced")
    decisions = make_pipeline(MinMaxScaler((-1, 1)), machine).fit(x, y).decision_function(x)
    assert np.corrcoef(head(x), decisions)[0, 1] > 1 - 1e-5


@pytest.mark.parametrize("size", [2, 3, 4])
def test_median_equals_scipys(size):
    x = torch.rand(2, 3, 6, 5)
    expected = ndimage.median_filter(x.numpy(), (1, 1, size, size), mode="reflect")
    np.testing.assert_array_equal(squeezing.median_filter(x, size), expected)


def test_an_attacked_median_keeps_its_values_and_shares_gradients_among_ties():
    x = (torch.randint(4, (2, 3, 6, 5)) / 3).requires_grad_()
    padded = nn.functional.pad(x, (1, 0, 1, 0), "replicate")
    a, b, c, d = (padded[..., i : i + 6, j : j + 5] for j, i in np.ndindex(2, 2))
    expected = a.maximum(b).minimum(c.maximum(d)).maximum(a.minimum(b).maximum(c.minimum(d)))
    found, weights = squeezing.median_filter(x, 2), torch.randn_like(x)
    np.testing.assert_array_equal(found.detach(), ndimage.median_filter(x.detach(), (1, 1, 2, 2)))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (found, expected)))


def test_non_local_means_matches_a_loop_over_pixels():
    x = torch.rand(1, 1, 5, 4)
    padded = np.pad(x[0, 0].numpy() * 255, 3, "symmetric")
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
    expected = np.empty((5, 4))
    for i, j in np.ndindex(5, 4):
        near = patches[i : i + 5, j : j + 5]
        weights = np.exp(-((near - near[2, 2]) ** 2).mean((2, 3)) / 80**2)
        expected[i, j] = np.average(near[..., 1, 1], weights=weights) / 255
    close(squeezing.non_local_means(x, 5, 3, 80)[0, 0], expected)


def test_non_local_means_on_colour_removes_faint_noise_and_keeps_edges():
    clean = torch.tensor([0.8, 0.5, 0.3]).reshape(1, 3, 1, 1).repeat(1, 1, 12, 12)
    clean[..., 6:] = 1 - clean[..., 6:]
    noisy = clean + 0.004 * torch.randn_like(clean)
    error = squeezing.non_local_means(noisy, 13, 3, 2) - clean
    assert error.norm() < 0.4 * (noisy - clean).norm()


def test_feature_squeezing_is_the_largest_shift():
    classifier, x, _ = tiny_problem((1, 8, 8))
    median = torch.from_numpy(ndimage.median_filter(x.numpy(), (1, 1, 2, 2), mode="reflect"))
    p, *squeezed = (classifier(v).softmax(1) for v in (x, (x > 0.5).float(), median))
    expected = torch.maximum(*((q - p).abs().sum(1) for q in squeezed))
    close(FeatureSqueezing()(classifier, x).exp(), expected)


def test_the_shift_squeezer_moves_the_image_by_a_pixel():
    classifier, x, _ = tiny_problem((3, 8, 8))
    moved = torch.from_numpy(ndimage.shift(x.numpy(), (0, 0, 1, 1), order=0, mode="nearest"))
    expected = (classifier(moved).softmax(1) - classifier(x).softmax(1)).abs().sum(1)
    close(FeatureSqueezing(["shift"])(classifier, x).exp(), expected)


def test_feature_squeezing_tells_saturated_predictions_apart():
    x = as_images([[0.9, 0.1], [0.9, 0.2]])
    close(FeatureSqueezing(["depth"])(lambda x: 100 * x.flatten(1), x), math.log(2) - np.r_[80, 70])


@pytest.mark.parametrize("step", [0, 0.01])
def test_mahalanobis_matches_scikit_learn(step):
    classifier, x, y = tiny_problem()
    detector = Mahalanobis(["first", "second"], step).fit_reference(classifier, x[5:], y[5:])
    features = detector.features(classifier, x[:5])
    for column, layer in enumerate(["first", "second"]):
        z, labels = vectors(classifier, x[5:], layer), y[5:].numpy()
        means = np.stack([z[labels == c].mean(0) for c in range(3)])
        precision = EmpiricalCovariance().fit(z - means[labels]).precision_
        queries = x[:5].clone().requires_grad_()
        hidden = classifier.with_hidden(queries, [layer])[1][layer].mean((2, 3))
        offsets = hidden[:, None] - torch.from_numpy(means)
        (offsets @ torch.from_numpy(precision) * offsets).sum(2).amin(1).sum().backward()
        moved = vectors(classifier, x[:5] - step * queries.grad.sign(), layer)
        expected = distance.cdist(moved, means, "mahalanobis", VI=precision).min(1) ** 2 / 2
        close(features[:, column], np.log(expected), 1e-3)


def test_mahalanobis_ignores_a_dead_channel():
    x, y = torch.rand(30, 1, 1, 3), torch.arange(30) % 2
    alive, padded = (
        Mahalanobis().fit_reference(nn.Flatten(), v, y).features(nn.Flatten(), v)
        for v in (x, F.pad(x, (0, 1), value=0.3))
    )
    close(padded, alive)


def test_kernel_density_and_its_bandwidth_match_scikit_learn():
    classifier, x, y = tiny_problem()
    detector = KDBU().fit_reference(classifier, x[10:], y[10:])
    h, z, labels = float(detector.bandwidth), vectors(classifier, x, "pool"), y.numpy()
    predicted = classifier(x).argmax(1).numpy()

    def density(h, row, label):
        peers = [i for i in range(10, 60) if labels[i] == label and i != row]
        return KernelDensity(bandwidth=h).fit(z[peers]).score_samples(z[[row]])[0]

    log_kernel = 1 - detector.features(classifier, x[:10])[:, 0].exp()
    expected = [density(h, row, predicted[row]) for row in range(10)]
    close(log_kernel - 3 * math.log(2 * math.pi * h**2), expected, 1e-3)
    fits = [sum(density(h * k, i, labels[i]) for i in range(10, 60)) for k in (0.7, 1, 1.4)]
    assert np.argmax(fits) == 1


def test_uncertainty_matches_real_dropout():
    classifier, x, y = tiny_problem()
    detector = KDBU(dropout=0.1, samples=4000).fit_reference(classifier, x, y)
    z = torch.from_numpy(vectors(classifier, x[:4], "pool")).float()
    expected = classifier.model.linear(F.dropout(z.repeat(4000, 1, 1), 0.1)).softmax(2).var(0)
    close(detector.features(classifier, x[:4])[:, 1] - expected.mean(1).log(), 0, 0.15)


def test_lid_of_distances_one_two_and_four():
    bank = as_images([[0.1, 0.0], [0.0, 0.2], [0.4, 0.0], [0.9, 0.9]])
    detector = LID(neighbours=3).fit_reference(nn.Flatten(), bank, torch.zeros(4).long())
    close(detector.features(nn.Flatten(), as_images([[0.0, 0.0]])).exp(), 1 / math.log(2))
    assert detector.features(nn.Flatten(), bank).isfinite().all()


@pytest.mark.parametrize("combine", ["harmonic", "fisher"])
def test_jtla_matches_a_loop_over_images(combine):
    classifier, x, y = tiny_problem(count=46)
    detector = JTLA(["second"], combine=combine).fit_reference(classifier, x[:40], y[:40])
    logits, labels, k = classifier(x).double().numpy(), y.numpy()[:40], 5
    counts = []
    for z in (x.flatten(1).double().numpy(), vectors(classifier, x, "second"), logits):
        z = z - z[:40].mean(0)
        far = distance.cdist(z, z[:40], "cosine") + 9 * np.eye(46, 40)
        counts.append([np.bincount(labels[row.argsort()[:k]], minlength=3) for row in far])
    counts = np.array(counts)

    def log_q(image, groups, c):
        in_class, beyond = np.flatnonzero(groups == c), []
        for n in counts:
            rates = (n[in_class].sum(0) + 0.1 / 3 + 0.9 * np.eye(3)[c]) / (len(in_class) * k + 1)
            t = stats.power_divergence(n, k * rates, axis=1, lambda_=0).statistic
            beyond.append(t[in_class] >= t[image] - 1e-9)
        pairs = itertools.combinations_with_replacement(beyond, 2)
        p = [((a & b).sum() + 1) / (len(in_class) + 1) for a, b in pairs]
        return np.log(stats.hmean(p) if combine == "harmonic" else np.prod(p))

    predicted = logits.argmax(1)
    expected = [
        max(log_q(i, labels, c) for c in range(3) if c != predicted[i])
        - log_q(i, predicted[:40], predicted[i])
        for i in range(40, 46)
    ]
    close(detector(classifier, x[40:]), expected)


def test_libre_starts_as_the_classifier_and_matches_a_loop_over_candidates():
    classifier, x, _ = tiny_problem(count=6)
    network = CandidateNetwork(classifier, "second", 4).requires_grad_(False)
    close(network(x)[0], classifier(x))
    close(LiBRe(network)(classifier, x).exp(), 0, 1e-10)
    for weight in network.candidates.parameters():
        weight += 0.1 * torch.randn_like(weight)
    each = torch.stack([block(classifier.model.first(x)) for block in network.candidates])
    rebuilt = CandidateNetwork.from_state(classifier, network.state_dict())
    close(LiBRe(rebuilt)(classifier, x), each.var(0).mean((1, 2, 3)).log())
    choices = torch.tensor([[3, 0, 0, 1, 3, 1], [0, 1, 3, 3, 1, 0]])
    close(network(x, choices)[1], each[choices, torch.arange(6)])


class StandardNormal(nn.Module):
    """The exact noise prediction for standard normal data, whose score is −x_t."""

    def forward(self, x, labels):
        t = labels.double()[:, None, None, None] / 999
        return (x * (1 - (-19.9 * t**2 / 2 - 0.1 * t).exp()).sqrt()).float()


def test_eps_matches_the_exact_score_and_a_gaussian_kernel():
    classifier, x, y = tiny_problem(count=12)
    detector = EPS(StandardNormal(), kernel_steps=0).fit_reference(classifier, x, y)
    t = np.arange(1, 21) / 1000
    noise = detector.bank + np.exp(-19.9 * t**2 / 4 - 0.05 * t).mean() * (2 * x - 1)
    close(noise, noise[:1].expand_as(noise), 1e-5)
    assert 0.005 < noise.std() < 0.02  # √(mean σ² / 20) is 0.011
    detector.kernel.scales[2] = 50  # e = 1
    expected = rbf_kernel(detector.bank.flatten(1), gamma=float((-detector.kernel.scales[1]).exp()))
    close(detector(classifier, x), -np.log(expected.mean(1)))


def test_fewer_passes_of_eps_cover_the_same_times():
    classifier, x, y = tiny_problem(count=4)
    detector, times = EPS(StandardNormal(), kernel_steps=0, passes=4), []
    detector.network.register_forward_pre_hook(lambda _, given: times.append(given[1][0] / 999))
    detector.fit_reference(classifier, x, y)
    t = np.array([3, 8, 13, 18]) / 1000  # the middles of 1 to 5, 6 to 10, and so on
    close(torch.stack(times), np.tile(t, 2))
    noise = detector.bank + np.exp(-19.9 * t**2 / 4 - 0.05 * t).mean() * (2 * x - 1)
    close(noise, noise[:1].expand_as(noise), 1e-5)


def test_training_raises_the_kernels_power_on_new_maps():
    natural, attacked = torch.randn(2, 96, 1, 8, 8)
    attacked = (attacked + attacked.roll(1, 3)) / math.sqrt(2)
    powers = []
    for steps in (0, 60):
        kernel = DeepKernel()
        kernel.fit(natural[:48], attacked[:48], steps, Draws(torch.zeros(1).long()))
        powers.append(kernel._power(torch.cat([natural[48:], attacked[48:]])))
    assert powers[1] > powers[0] + 0.1


@torch.no_grad()
def test_partial_convolution_matches_its_equation():
    layer, x = PartialConv2d(2, 3), torch.randn(1, 2, 6, 5)
    mask = (torch.rand(1, 2, 6, 5) < 0.5).float()
    mask[..., :3, :3] = 0
    y, valid = layer(x * mask, mask.sum(1, keepdim=True))
    padded, known = F.pad(x * mask, [1] * 4)[0], F.pad(mask, [1] * 4)[0]
    for i, j in np.ndindex(6, 5):
        count = known[:, i : i + 3, j : j + 3].sum()
        total = (layer.weight * padded[:, i : i + 3, j : j + 3]).sum((1, 2, 3))
        close(y[0, :, i, j], total * 18 / count + layer.bias if count else 0)
    close(valid[0, 0], ndimage.binary_dilation(mask[0].any(0), np.ones((3, 3))))
    inpainter = Inpainter(2, 4)
    assert torch.equal(inpainter(x, mask), inpainter(x + 5 * (1 - mask), mask))


def test_dss_matches_algorithm_1_image_by_image():
    classifier, x, _ = tiny_problem(count=4)
    inpainter = Inpainter(3, 4, 2)
    nn.init.constant_(inpainter.out.bias, 0.5)
    features = DSS(inpainter, loops=3).features(classifier, x)
    for image, found in zip(x.split(1), features, strict=True):
        state, expected = image, []
        for _ in range(3):
            point = state.clone().requires_grad_()
            logits = classifier(point).double()
            F.cross_entropy(logits, logits.argmax(1)).backward()
            mask = (point.grad > point.grad.flatten().kthvalue(round(0.03 * 192)).values).float()
            generated = inpainter(state * mask, mask).clamp(0, 1)
            state = mask * state + (1 - mask) * generated
            drifts = [
                f(v) - f(image) for f in (torch.clone, classifier) for v in (state, generated)
            ]
            expected += [drift.flatten().norm(p) for drift in drifts for p in (1, 2)]
        close(found, expected)


def test_a_long_table_is_scored_in_parts(examples):
    detector, (x, y) = NSS(head="logistic"), examples
    detector.fit(x, y)
    long, sizes = x.repeat(100, 1), []
    detector.head.register_forward_pre_hook(lambda head, inputs: sizes.append(len(inputs[0])))
    close(detector.score(long), long @ detector.head.weight + detector.head.bias)
    assert max(sizes) < len(long) / 2
