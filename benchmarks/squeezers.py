"""Which squeezers find which attacks on CIFAR-10, by the move in probabilities and in logits.

    python benchmarks/squeezers.py

The model and the calibration images are those of `cifar10-cpu`. An AUROC far
below 50 means that the attacked images move less than the natural ones.
"""

import argparse

import cifar10
import torch
from torch import Tensor

from advjury import Classifier
from advjury.attacks import FGSM, PGD, DeepFool, Group
from advjury.attacks.engine.running import predict
from advjury.data.load_model import ModelConfig, load_model
from advjury.detectors import FeatureSqueezing
from advjury.detectors.heads import Logistic
from advjury.evaluation.metrics import detection
from advjury.support.batches import ImageBatch
from advjury.tables import FOLDS

ATTACKS = {
    "PGD 8/255": PGD(eps=8 / 255, steps=10, step_size=2 / 255),
    "PGD 1/255": PGD(eps=1 / 255, steps=10, step_size=0.25 / 255),
    "FGSM 8/255": FGSM(eps=8 / 255),
    "DeepFool": DeepFool(),
}
SQUEEZERS = {
    "depth, 5 bits": FeatureSqueezing(["depth"]),
    "depth, 3 bits": FeatureSqueezing(["depth"], bits=3),
    **{name: FeatureSqueezing([name]) for name in ("median", "nlm", "shift", "zoom")},
}
COMBINED = {
    "depth, median, nlm": ["depth, 5 bits", "median", "nlm"],
    "depth, shift": ["depth, 5 bits", "shift"],
}
CLEAN, NOISY, ATTACKED = range(3)


def features(classifier: Classifier, x: Tensor) -> dict[str, Tensor]:
    """Return each row's features [N, its squeezers, 4] of the images `x` [N, C, H, W]."""
    alone = {
        name: torch.cat([detector.features(classifier, part) for part in x.split(50)])
        for name, detector in SQUEEZERS.items()
    }
    rows = {name: [name] for name in alone} | COMBINED
    return {row: torch.stack([alone[name] for name in names], 1) for row, names in rows.items()}


def regressed(values: Tensor, fooled: Tensor) -> Tensor:
    """Return cross-validated logistic scores [N, 3] from the three versions' `values` [N, 3, F]."""
    folds, scores = torch.arange(len(values)) % FOLDS, values.new_empty(len(values), 3).double()
    for fold in range(FOLDS):
        held, head = folds == fold, Logistic()
        natural, attacked = values[~held, :ATTACKED].flatten(0, 1), values[~held & fooled, ATTACKED]
        examples = torch.cat([natural, attacked])
        head.fit(examples, torch.arange(len(examples)) >= len(natural))
        scores[held] = head(values[held].flatten(0, 1)).view(-1, 3)
    return scores


def aurocs(scores: Tensor, fooled: Tensor) -> str:
    """Return the AUROC of `scores` [N, 3] against the clean images, and against the noisy ones."""
    found = (detection(scores[:, kind], scores[fooled, ATTACKED]) for kind in (CLEAN, NOISY))
    return " /".join(f"{100 * each.auroc:6.1f}" for each in found)


def median_lead(logits: Tensor) -> float:
    """Return the median of the largest logit's lead over the second, for `logits` [N, classes]."""
    first, second = logits.topk(2).values.unbind(1)
    return float((first - second).median())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    cifar10.add_arguments(parser)
    parser.add_argument("--images", type=int, default=200, help="at most 600")
    options = parser.parse_args()

    data = cifar10.splits(options)
    classifier = load_model(ModelConfig(**cifar10.CLASSIFIER), data.sources).classifier
    batch = data["calibration"].batch(slice(options.images))
    logits = predict(classifier, batch.images)
    correct = logits.argmax(1) == batch.labels
    batch = ImageBatch(batch.ids[correct], batch.labels[correct], batch.images[correct])
    clean = features(classifier, batch.images)
    print(f"{len(batch)} images, whose class leads by {median_lead(logits[correct]):.1f} logits.")
    print(
        "AUROC against clean / noisy images. `regression` learns from both moves, as in a fusion."
    )
    for name, attack in ATTACKS.items():
        result = Group(name, {name: attack}).attack(classifier, batch, noise=True)
        fooled = result.fooled[:, 0]
        lead = median_lead(result.variant_logits[fooled, 0])
        print(f"\n{name}: {int(fooled.sum())} fooled; the wrong class leads by {lead:.1f} logits.")
        print(f"{'':20}{'probabilities':>17}{'logits':>17}{'regression':>17}{'label kept':>12}")
        noisy, attacked = (features(classifier, x[:, 0]) for x in (result.noisy, result.variants))
        for row in clean:
            values = torch.stack([clean[row], noisy[row], attacked[row]], 1)
            by_probability, _, by_logits, _ = values.amax(2).unbind(2)
            scores = by_probability, by_logits, regressed(values.flatten(2), fooled)
            kept = (attacked[row][fooled, :, 3] > 0).all(1).double().mean()
            cells = "".join(f"{aurocs(each, fooled):>17}" for each in scores)
            print(f"{row:20}{cells}{kept:12.0%}", flush=True)


if __name__ == "__main__":
    main()
