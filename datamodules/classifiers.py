"""The classifier under attack, from a file."""

from dataclasses import dataclass
from pathlib import Path

from advjury.datamodules.sources import find_file
from advjury.datamodules.splits import Data
from advjury.errors import InputError, require
from advjury.networks import Classifier, build_network
from advjury.networks.weights import load_weights
from advjury.storage import read_checkpoint


@dataclass(frozen=True)
class SavedClassifier:
    """A bundled architecture and its weights.

    Args:
        checkpoint: Looked for in the data folder, then in the working folder. One that
            `ClassifierModule` wrote already knows the next three settings.
        architecture: Such as `resnet20`.
        mean: Of the normalisation that the network was trained with, for each channel.
        std: Likewise.
        compile: Run attacks through `torch.compile`.
    """

    checkpoint: str | None = None
    architecture: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    compile: bool = False

    def load(self, data: Data) -> Classifier:
        """The frozen classifier for these images."""
        require(self.checkpoint, "The classifier needs a `checkpoint`. Train one, or name yours.")
        folder = Path(data.data_dir).expanduser()
        try:
            path = find_file(str(self.checkpoint), folder)
        except InputError:
            raise InputError(
                f"The classifier's checkpoint '{self.checkpoint}' is not in '{folder}' or in the "
                "working folder. Train the classifier first, or check the name and --data-dir."
            ) from None
        checkpoint = read_checkpoint(path)
        ours = isinstance(checkpoint, dict) and "advjury" in checkpoint
        saved = checkpoint.get("hyper_parameters", {}) if ours else {}
        architecture, mean, std = (
            getattr(self, name) or saved.get(name) for name in ("architecture", "mean", "std")
        )
        require(architecture, f"'{path}' does not name its network. Set the `architecture`.")
        network = build_network(str(architecture), data.shape, data.classes)
        load_weights(network, checkpoint, path)
        return Classifier(network, mean, std, compile=self.compile)
