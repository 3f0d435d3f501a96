"""What a detector's class says of itself, so that a run and a guard need not know its kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from advjury.networks import Classifier


@dataclass(frozen=True)
class TrainedNetwork:
    """A network that a detector takes ready-made, and how a run gets it.

    Args:
        section: The name of its training stage. Detectors that give the same one share it.
        module: The LightningModule that trains it as its `network`, or that class's import path.
        argument: The detector's argument that takes it.
        part: The submodule that this detector takes, if not all of it.
        pretrained: An entry may bring a `network` of its own instead.
    """

    section: str
    module: str | type
    argument: str = "network"
    part: str = ""
    pretrained: bool = False


class Described:
    """The defaults suit a detector that is made from plain settings alone."""

    reference_split: ClassVar[Literal["train", "reference"] | None] = None
    """Its clean images: the classifier's training images, or ones that it has not seen."""
    trained_network: ClassVar[TrainedNetwork | None] = None
    """With one, also write `network_sizes` and `blank_network`."""
    head_settings: ClassVar[Sequence[str]] = ()
    """Those that leave its features as they are, so that a change attacks nothing again."""
    head_module: ClassVar[str | None] = None
    """The import path of a LightningModule that fits its head, if a run is to use one."""
    gives_log_odds: ClassVar[bool] = False
    """Its network was trained as a detector, so its score needs neither head nor calibration."""
    takes_members: ClassVar[bool] = False
    """Its `members` are other detectors, which an experiment gives by name."""
    default_members: ClassVar[str] = "full"
    """Their preset."""
    wraps_code: ClassVar[bool] = False
    """Its settings name a user's code, which a guard never stores. It has a `fingerprint()`."""
    tolerates_tf32: ClassVar[bool] = False
    """TF32 was measured to change its AUROC by 0.2 at most, so a run on a GPU may use it."""

    def member_names(self) -> Sequence[str]:
        """The detectors whose features, side by side, are its own."""
        return ()

    def reference_attacks(self) -> list[dict[str, Any]]:
        """The `attack`, `norm` and `eps` of those that it makes of its clean images and learns."""
        return []

    def adaptation(self, labels: Tensor) -> str:
        """What it does differently with reference images of these `labels` [N], for a run to say."""
        return ""

    def second_classifier(self) -> Classifier | None:
        """One of its own that votes on the label, which attackers and reports then take into account."""
        return None

    def network_sizes(self) -> list[Any]:
        """What a guard stores for `blank_network`."""
        return []

    def network_code(self) -> nn.Module | None:
        """Its trained network, if that is a user's own code. Whoever loads the guard then passes the
        class, and `blank_network` gets it as a fourth argument."""
        return None

    @classmethod
    def blank_network(
        cls, sizes: Sequence[Any], classifier: Classifier, state: Mapping[str, Tensor]
    ) -> nn.Module:
        """The network that the detector's stored `state` is about to be loaded into."""
        raise NotImplementedError(f"{cls.__name__} has a trained network, and needs blank_network.")

    @classmethod
    def check_training(
        cls, settings: Mapping[str, Any], module: Mapping[str, Any], where: str
    ) -> None:
        """Refuse `settings` that do not suit the arguments of the `module` that trains its network."""

    @classmethod
    def with_code(cls, settings: Mapping[str, Any], code: Any) -> dict[str, Any]:
        """Stored `settings`, with the caller's `code` for whatever in them names some."""
        return {**settings, "network": code}
