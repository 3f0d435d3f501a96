"""What benchmarks/attacks.py compares: each of our attacks beside the peers at equal settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import foolbox
import numpy as np
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from pyautoattack.autoattack import AutoAttack as AuthorsAutoAttack
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.fab_pt import FABAttack_PT
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

from advjury import Classifier, attacks
from advjury.support.batches import ImageBatch

Runner = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""(the plain model, images, labels) -> attacked images. Wrapping the model is part of the run."""


class Row(NamedTuple):
    norm: str
    eps: float | None
    """None for attacks that seek the smallest perturbation."""
    images: int
    ours: Runner
    peers: dict[str, Runner]
    timed: int = 0
    """How many images the speed table uses; 0 leaves the row out of it."""
    targeted: bool = False
    """Only the class after the label is a success."""
    photos: bool = False
    """The model is a ResNet-18 at 224 px, and not the ResNet-20."""


def from_torchattacks(name: str, **settings: Any) -> Runner:
    return lambda model, x, y: getattr(torchattacks, name)(model, **settings)(x, y)


def from_foolbox(name: str, eps: float | None = None, **settings: Any) -> Runner:
    def run(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=x.device)
        extra = {}
        if name == "HopSkipJumpAttack":  # without these it raises if one image finds no start
            predicted = model(x).argmax(1)
            extra["starting_points"] = x[(predicted[None] != y[:, None]).byte().argmax(1)]
        attack = getattr(foolbox.attacks, name)(**settings)
        return attack(wrapped, x, y, epsilons=eps, **extra)[1]

    return run


def from_art(name: str, **settings: Any) -> Runner:
    def run(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        estimator = PyTorchClassifier(
            model,
            nn.CrossEntropyLoss(),
            tuple(x.shape[1:]),
            10,
            clip_values=(0.0, 1.0),
            device_type="gpu" if x.is_cuda else "cpu",
        )
        # HopSkipJump hands it float64 under NumPy 2.
        predict = estimator.predict
        estimator.predict = lambda x, **options: predict(np.asarray(x, "float32"), **options)
        attack = getattr(evasion, name)(estimator, batch_size=64, verbose=False, **settings)
        return torch.from_numpy(attack.generate(x.cpu().numpy(), y.cpu().numpy())).to(x)

    return run


def from_authors(attack: type, **settings: Any) -> Runner:
    return lambda model, x, y: attack(model, device=x.device, **settings).perturb(x, y)


def pgd_peers(eps: float, steps: int, size: float) -> dict[str, Runner]:
    return {
        "torchattacks": from_torchattacks("PGD", eps=eps, alpha=size, steps=steps),
        "foolbox": from_foolbox("LinfPGD", eps, abs_stepsize=size, steps=steps),
        "ART": from_art(
            "ProjectedGradientDescent", eps=eps, eps_step=size, max_iter=steps, num_random_init=1
        ),
    }


def pgd_rows() -> dict[str, Row]:
    eps = 1 / 255
    l2 = {
        "torchattacks": from_torchattacks("PGDL2", eps=0.1, alpha=0.025, steps=10),
        "foolbox": from_foolbox("L2PGD", 0.1, abs_stepsize=0.025, steps=10),
    }
    dense = {"foolbox": from_foolbox("L1PGD", 3.0, abs_stepsize=0.75, steps=10)}
    sparse = {"foolbox": from_foolbox("SparseL1DescentAttack", 1.5, abs_stepsize=0.375, steps=10)}
    return {
        "pgd-linf": Row("inf", eps, 128, attacks.PGD(eps=eps), pgd_peers(eps, 10, eps / 4), 128),
        "pgd-l2": Row("2", 0.1, 128, attacks.PGD(norm="2", eps=0.1), l2),
        "pgd-l1-dense": Row("1", 3, 128, attacks.PGD(norm="1", eps=3), dense),
        "pgd-l1-sparse": Row("1", 1.5, 128, attacks.BIM(norm="1", eps=1.5, sparsity=0.01), sparse),
    }


def autoattack_rows() -> dict[str, Row]:
    rows = {}
    for norm, eps, wide in (("inf", 0.75 / 255, 8 / 255), ("2", 0.1, 1.0), ("1", 1.5, 12.0)):
        name, first = f"L{norm}", norm == "inf"
        for loss in ("ce", "dlr"):
            theirs = {"norm": name, "eps": eps, "loss": loss}
            peers = {
                "pyautoattack": from_authors(
                    APGDAttack, n_iter=20, use_largereps=norm == "1", **theirs
                )
            }
            if first:
                peers["torchattacks"] = from_torchattacks("APGD", steps=20, **theirs)
            ours = attacks.APGD(norm=norm, eps=eps, steps=20, loss=loss)
            rows[f"apgd-{loss}-l{norm}"] = Row(
                norm, eps, 64, ours, peers, 128 * (first and loss == "ce")
            )
        fab = from_authors(
            FABAttack_PT, norm=name, n_iter=20, eps=1e3, targeted=True, n_target_classes=1
        )
        ours = attacks.FAB(norm=norm, steps=20, targeted=True, candidates=1)
        rows[f"fab-l{norm}"] = Row(norm, None, 48, ours, {"pyautoattack": fab})
        peers = {"pyautoattack": from_authors(SquareAttack, norm=name, eps=wide, n_queries=200)}
        if first:
            peers["torchattacks"] = from_torchattacks("Square", eps=wide, n_queries=200)
        ours = attacks.Square(norm=norm, eps=wide, queries=200)
        rows[f"square-l{norm}"] = Row(norm, wide, 224 if first else 100, ours, peers, 100 * first)

    eps = 0.75 / 255
    targeted = from_authors(APGDAttack_targeted, eps=eps, n_iter=10, n_target_classes=3)
    ours = attacks.APGD(eps=eps, steps=10, loss="targeted", targets=3)
    rows["apgd-targeted-linf"] = Row("inf", eps, 64, ours, {"pyautoattack": targeted})

    def whole(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        attack = AuthorsAutoAttack(model, eps=eps, seed=0, device=x.device)
        attack.apgd.n_iter = attack.apgd_targeted.n_iter = attack.fab.n_iter = 10
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = 2
        attack.square.n_queries = 50
        found = attack.run_standard_evaluation(x, y)
        return found[0] if isinstance(found, tuple) else found

    ours = attacks.AutoAttack(eps=eps, steps=10, targets=2, queries=50)
    return rows | {"autoattack-linf": Row("inf", eps, 64, ours, {"pyautoattack": whole})}


def minimum_norm_rows() -> dict[str, Row]:
    deepfool = {
        "foolbox": from_foolbox("L2DeepFoolAttack"),
        "torchattacks": from_torchattacks("DeepFool"),
    }
    cw = {
        "torchattacks": from_torchattacks("CW", c=1, steps=100),
        "foolbox": from_foolbox(
            "L2CarliniWagnerAttack", binary_search_steps=1, steps=100, initial_const=1.0
        ),
    }
    # Both peers above stop the whole batch once its loss stalls. Only foolbox can be told not to.
    searching = from_foolbox(
        "L2CarliniWagnerAttack",
        binary_search_steps=3,
        steps=25,
        initial_const=0.01,
        stepsize=0.004,
        abort_early=False,
    )
    search = attacks.CarliniWagner(steps=25, rounds=3, c=0.01, learning_rate=0.004)
    hop = {
        "foolbox": from_foolbox("HopSkipJumpAttack", steps=10, initial_gradient_eval_steps=20),
        "ART": from_art("HopSkipJump", max_iter=10, init_eval=20),
    }
    return {
        "deepfool": Row("2", None, 32, attacks.DeepFool(), deepfool, 32),
        "cw-l2": Row("2", None, 32, attacks.CarliniWagner(steps=100, rounds=1, c=1), cw, 32),
        "cw-l2-all-steps": Row("2", None, 32, search, {"foolbox": searching}, 32),
        "hop": Row("2", None, 24, attacks.HopSkipJump(steps=10, probes=20), hop, 16),
    }


def option_rows() -> dict[str, Row]:
    """Transfer attacks on their own model, targets, restarts and the margin."""
    rows = {}
    for kind, eps in (
        (attacks.MIFGSM, 1 / 255),
        (attacks.DIFGSM, 1 / 255),
        (attacks.TIFGSM, 4 / 255),
    ):
        peer = from_torchattacks(kind.__name__, eps=eps, alpha=eps / 4)
        rows[kind.family] = Row("inf", eps, 224, kind(eps=eps), {"torchattacks": peer}, 128)

    def next_class(name: str, **settings: Any) -> Runner:
        def run(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            attack = getattr(torchattacks, name)(model, **settings)
            attack.set_mode_targeted_by_label(quiet=True)
            return attack(x, (y + 1) % 10)

        return run

    eps = 2 / 255
    for name, ours, peer in (
        ("pgd", attacks.PGD(eps=eps), next_class("PGD", eps=eps, alpha=eps / 4)),
        ("mi-fgsm", attacks.MIFGSM(eps=eps), next_class("MIFGSM", eps=eps, alpha=eps / 4)),
    ):
        aimed = partial(lambda attack, model, x, y: attack(model, x, y, target=(y + 1) % 10), ours)
        rows[f"{name}-target"] = Row("inf", eps, 128, aimed, {"torchattacks": peer}, targeted=True)
    eps = 0.75 / 255
    restarted = from_art(
        "ProjectedGradientDescent", eps=eps, eps_step=eps / 4, max_iter=10, num_random_init=3
    )
    rows["pgd-restarts"] = Row("inf", eps, 64, attacks.PGD(eps=eps, restarts=3), {"ART": restarted})
    margin = {
        "torchattacks": from_torchattacks("UPGD", eps=eps, alpha=eps / 4, loss="margin", decay=0)
    }
    rows["bim-margin"] = Row("inf", eps, 128, attacks.BIM(eps=eps, loss="margin"), margin)
    return rows


def photo_rows() -> dict[str, Row]:
    """Return speed rows at 224 px, with budgets at which some images resist."""
    rows = {}
    for name, kind, eps in (
        ("pgd-linf", attacks.PGD, 0.25 / 255),
        ("apgd-ce-linf", attacks.APGD, 0.25 / 255),
        ("mi-fgsm", attacks.MIFGSM, 0.25 / 255),
        ("di-fgsm", attacks.DIFGSM, 0.5 / 255),
        ("ti-fgsm", attacks.TIFGSM, 2 / 255),
    ):
        step_size = {} if kind is attacks.APGD else {"alpha": eps / 4}
        peers = {"torchattacks": from_torchattacks(kind.__name__, eps=eps, steps=10, **step_size)}
        rows[f"{name}-224"] = Row("inf", eps, 0, kind(eps=eps, steps=10), peers, 24, photos=True)
    return rows


def mead_row() -> Row:
    """The twelve arms of one group, against twelve cross-entropy attacks with the same steps."""
    (group,) = attacks.load_suite({"base": "mead-light", "only": ["linf-0.03125"]}).groups

    def ours(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        batch = ImageBatch(torch.arange(len(x), device=x.device), y, x)
        return group.attack(Classifier(model), batch).variants[:, 0]

    def loop(peer: str) -> Runner:
        def run(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            found = []
            for arm in map(attacks.Attack.describe, group.arms.values()):
                settings = arm["eps"], arm.get("steps", 1), arm.get("step_size", arm["eps"])
                found.append(pgd_peers(*settings)[peer](model, x, y))
                with torch.no_grad():
                    model(found[-1])  # a group also judges each arm
            return found[0]

        return run

    return Row("inf", 0.03125, 0, ours, {p: loop(p) for p in ("torchattacks", "foolbox")}, 32)


ROWS = (
    pgd_rows()
    | autoattack_rows()
    | minimum_norm_rows()
    | option_rows()
    | photo_rows()
    | {"mead-group": mead_row()}
)
