"""All detectors have this one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from advjury.detectors.gradient_estimates import is_attacked
from advjury.detectors.heads import FirstFeature, Head, platt
from advjury.detectors.observation import Observation
from advjury.detectors.state import Fitted
from advjury.detectors.user_gradients import with_gradient
from advjury.errors import InputError
from advjury.networks import Classifier
from advjury.support.chunks import Chunks, pieces
from advjury.support.imports import is_bundled
from advjury.support.randomness import Draws, derive_seed
from advjury.support.torch_modes import check_images, full_precision

_MOST_ROWS = 4096  # a head's activations for a whole suite would not fit in memory


@dataclass(frozen=True)
class TrainedNetwork:
    """This says how a run gets a network that a detector takes ready-made.

    Args:
        section: The name of its training stage. Detectors that give the same one share it.
        module: The LightningModule that trains it as its `network`, or that class's import path.
            A published network that stays frozen has none.
        argument: The detector's argument that takes it.
        part: The submodule that this detector takes, if not all of it.
        pretrained: An entry may bring a `network` of its own instead.
    """

    section: str
    module: str | type | None
    argument: str = "network"
    part: str = ""
    pretrained: bool = False


class Detector(Fitted, ABC):
    """A detector maps images to `features`, a `score` that rises with suspicion, and a `probability`.

    A detector does not own the classifier, keeps all fitted state in its `state_dict`, and scores
    each image independently of its batch. Subclasses write `extract` and choose a head. One that
    compares with clean images also sets `reference_split` and writes `reference` and `prepare`.
    The class attributes, and the methods from `member_names` on, tell a run and a guard what a
    detector needs. Their defaults suit one that is made from plain settings alone.
    """

    reference_split: ClassVar[Literal["train", "reference"] | None] = None
    """This says which clean images `reference` gets: `train` for the classifier's training images,
    `reference` for ones that it has not seen, or None for none."""
    reference_versions: ClassVar[int] = 1
    """`reference` measures so many versions of each image. Estimates of a run's time read this."""
    trained_network: ClassVar[TrainedNetwork | None] = None
    """A detector with a trained network also writes `network_sizes` and `blank_network`."""
    head_settings: ClassVar[Sequence[str]] = ()
    """These settings leave the features as they are, so that a change attacks nothing again."""
    added_settings: ClassVar[Sequence[str]] = ()
    """Earlier runs lack these settings. While one is None, it is no part of a stage's key."""
    head_module: ClassVar[str | None] = None
    """This is the import path of a LightningModule that fits the head, if a run is to use one."""
    gives_log_odds: ClassVar[bool] = False
    """If true, the network was trained as a detector, and needs neither head nor calibration."""
    takes_members: ClassVar[bool] = False
    """If true, the argument `members` holds other detectors, which an experiment gives by name."""
    lends_features: ClassVar[bool] = True
    """If true, the features make sense to another head, so the detector can join a fusion."""
    default_members: ClassVar[str] = "full"
    """This preset names the members where an experiment gives none."""
    wraps_code: ClassVar[bool] = False
    """If true, the settings name a user's code, which a guard never stores. The detector then
    has a `fingerprint()`."""
    tolerates_tf32: ClassVar[bool] = False
    """If true, TF32 was measured to change the AUROC by 0.2 at most, so a GPU may use it."""

    calibration: Tensor
    """The calibration is the slope and intercept from score to log-odds."""
    natural_ranks: Tensor
    """A veto's member keeps the `p_values.knots` of its scores on natural images here."""
    added_state: ClassVar[Sequence[str]] = ("natural_ranks",)

    def __init__(self, head: Head | None = None) -> None:
        super().__init__()
        self.head = FirstFeature() if head is None else head
        self.declare("calibration", "natural_ranks")
        self.train(False)

    @abstractmethod
    def extract(self, seen: Observation) -> Tensor:
        """Return features [N, F] that are differentiable in the images where the method allows."""

    def hidden_layers(self, classifier: Classifier, images: Tensor) -> Sequence[str]:
        """Return the layers that `extract` and `reference` read, so that detectors share a pass."""
        return ()

    def reference(self, seen: Observation, labels: Tensor) -> dict[str, Tensor]:
        """Return what `prepare` needs from a batch of clean images, as tensors [N, ...]."""
        return {}

    def prepare(self, rows: Mapping[str, Tensor], labels: Tensor) -> None:
        """Fit the statistics of clean images, from all batches of `reference` joined."""

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever a parent module asks for."""
        return super().train(False)

    def fit_reference(
        self, classifier: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, batch_size: int = 256
    ) -> Self:
        """Show clean images `x` [N, C, H, W] with labels `y` [N] to a detector that needs them."""
        check_images(x)
        wrapped = Classifier.of(classifier)

        def read(rows: Tensor) -> dict[str, Tensor]:
            seen = _observe(self, wrapped, x[rows])
            with torch.no_grad(), full_precision(x.device):
                return self.reference(seen, y[rows.to(y.device)])

        references = Chunks(batch_size).named(read, torch.arange(len(x), device=x.device))
        prepare_and_keep(self, references, y)
        return self

    def features(self, classifier: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the features [N, F] of images `x` [N, C, H, W] in [0, 1]."""
        check_images(x)
        wrapped = Classifier.of(classifier)

        def work(rows: slice) -> tuple[Tensor]:
            return (extract_features(self, _observe(self, wrapped, x[rows])),)

        return Chunks(max(1, len(x))).map(work, len(x))[0]

    def fit(self, features: Tensor, adversarial: Tensor) -> Self:
        """Fit the head on features [N, F] and bool labels [N]. An earlier calibration is dropped."""
        with torch.inference_mode(False), full_precision(features.device):
            self.head.fit(features.detach().clone(), adversarial.bool().clone())
            self.calibration = features.new_empty(0)
        return self

    def score(self, features: Tensor) -> Tensor:
        """Return the float64 scores [N] of features [N, F]."""
        with full_precision(features.device):
            head = self.head if is_bundled(type(self.head)) else partial(with_gradient, self.head)
            return torch.cat([head(part) for part in pieces(features, _MOST_ROWS)])

    def calibrate(self, features: Tensor, adversarial: Tensor) -> Self:
        """Fit Platt scaling on held-out examples. It never changes a ranking."""
        with torch.inference_mode(False), torch.no_grad():
            self.calibration = platt(self.score(features), adversarial)
        return self

    def log_odds(self, features: Tensor) -> Tensor:
        """Return `probability` as log-odds [N], which do not saturate."""
        scores = self.score(features)
        if self.head.learns and self.calibration.numel() == 0:
            return scores
        self.require_fitted(self.calibration, "Call `calibrate(features, adversarial)` first.")
        return scores * self.calibration[0] + self.calibration[1]

    def probability(self, features: Tensor) -> Tensor:
        """Return the float64 probability [N] that each image is adversarial."""
        return self.log_odds(features).sigmoid()

    def forward(self, classifier: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the scores [N] of images [N, C, H, W]."""
        return self.score(self.features(classifier, x))

    def redraw(self, seed: int | None = None) -> Self:
        """Switch to other random draws, if the detector uses any."""
        return self

    @property
    def is_random(self) -> bool:
        """Return whether the features depend on draws that an attacker does not know."""
        return type(self).redraw is not Detector.redraw

    def state_without_members(self) -> dict[str, Tensor]:
        """Return the `state_dict` without the members', which are stored under their names."""
        state = self.state_dict()
        return {
            k: v for k, v in state.items() if not (self.takes_members and k.startswith("members."))
        }

    def state_to_pass_on(self) -> dict[str, Tensor]:
        """Return the state that a guard stores. It gives the same scores, and may reveal less."""
        return self.state_without_members()

    def member_names(self) -> Sequence[str]:
        """Return the names of the detectors whose features, side by side, are this one's."""
        return ()

    def reference_attacks(self) -> list[dict[str, Any]]:
        """Return the `attack`, `norm` and `eps` of the attacks that it makes to learn from."""
        return []

    def adaptation(self, labels: Tensor) -> str:
        """Return a note on what it does differently for reference images of these `labels` [N]."""
        return ""

    def second_classifier(self) -> Classifier | None:
        """Return its classifier that votes on the label, for attackers and reports to consider."""
        return None

    def vote(self, images: Tensor, classes: int) -> Tensor | None:
        """Return the logits [N, classes] of a network of its own that votes on the label, if any."""
        network = self.second_classifier()
        return None if network is None else network(images)

    def network_sizes(self) -> list[Any]:
        """Return what a guard stores for `blank_network`."""
        return []

    def network_code(self) -> nn.Module | None:
        """Return the trained network if that is a user's code.

        Whoever loads the guard passes the class, and `blank_network` gets it as a fourth argument.
        """
        return None

    @classmethod
    def blank_network(
        cls, sizes: Sequence[Any], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        """Return the network that the detector's stored `state` is about to be loaded into."""
        raise NotImplementedError(f"{cls.__name__} has a trained network, and needs blank_network.")

    @classmethod
    def check_training(
        cls, settings: Mapping[str, Any], module: Mapping[str, Any], where: str
    ) -> None:
        """Refuse `settings` that do not suit the arguments of the `module` that trains its network."""

    @classmethod
    def with_code(cls, settings: Mapping[str, Any], code: Any) -> dict[str, Any]:
        """Return stored `settings`, with the caller's `code` for whatever in them names some."""
        return {**settings, "network": code}


class Redrawable:
    """This mixin uses the same random draws for every image and every call, until `redraw`."""

    seed: int

    def redraw(self, seed: int | None = None) -> Self:
        """Switch to the draws of `seed`, or to the next ones. The fitted state stays valid."""
        self.seed = derive_seed(self.seed, "redraw") if seed is None else seed
        return self

    def _draws(self, device: torch.device) -> Draws:
        """Return one stream of draws, so that its numbers have shape [1, ...]."""
        return Draws(torch.zeros(1, dtype=torch.long, device=device)).fork("detector", self.seed)


def prepare_and_keep(detector: Detector, rows: Mapping[str, Tensor], labels: Tensor) -> None:
    """Call the detector's `prepare`, and turn the tensors that it sets into buffers."""
    with torch.no_grad(), full_precision(labels.device):
        detector.prepare(rows, labels)
    detector.keep_tensors(vars(detector))


def extract_features(detector: Detector, seen: Observation) -> Tensor:
    """Return the detector's features [N, F], also if `extract` gives one number for each image."""
    with full_precision(seen.images.device):
        attacked = is_attacked(seen.images)
        if not attacked or is_bundled(type(detector).extract):
            features = _features(detector, seen, seen.images.shape[0])
            if not attacked or features.requires_grad:  # a user's network in it may give none
                return features
        return _attacked_features(detector, seen)


def _attacked_features(detector: Detector, seen: Observation) -> Tensor:
    """Return a user's features [N, F] as a function of the least that `extract` reads of `seen`.

    A gradient that has to be estimated then takes few directions, and no passes of the classifier.
    """

    def from_outputs(widths: dict[str, int], joined: Tensor) -> Tensor:
        parts = zip(widths, joined.split(list(widths.values()), 1), strict=True)
        return _features(detector, SimpleNamespace(**dict(parts)), len(joined))

    def from_images(images: Tensor) -> Tensor:
        return _features(detector, Observation(seen.classifier, images), len(images))

    for names in (["logits"], ["logits", "features"]):
        outputs = [getattr(seen, name) for name in names]
        widths = {name: output.shape[1] for name, output in zip(names, outputs, strict=True)}
        with suppress(AttributeError):  # it reads more
            return with_gradient(partial(from_outputs, widths), torch.cat(outputs, 1))
    return with_gradient(from_images, seen.images, pixels=True)


def _features(detector: Detector, seen: Any, count: int) -> Tensor:
    features = detector.extract(seen)
    is_tensor = isinstance(features, Tensor)
    if is_tensor and features.ndim in (1, 2) and features.shape[0] == count:
        return features if features.ndim == 2 else features[:, None]
    returned = list(features.shape) if is_tensor else type(features).__name__
    raise InputError(f"`extract` must return a tensor [N] or [N, features], not {returned}.")


def _observe(detector: Detector, classifier: Classifier, x: Tensor) -> Observation:
    return Observation(classifier, x, detector.hidden_layers(classifier, x))
