"""Telling the user what the classifier is given, since a wrong size raises no error."""

from advjury.experiment.context import Setup

_RESIZING = {
    "crop": "scaled and cropped",
    "stretch": "stretched",
    "squash": "stretched and cropped",
    "border": "scaled and padded",
}


def input_note(setup: Setup) -> str:
    """Return the images' size, how others are brought to it, and how all are normalised."""
    steps, normalize = setup.splits.preprocessing, setup.model.classifier.normalize
    crop = f", keeping the central {100 * steps.crop:.3g}%"
    if steps.crop > 1:
        crop = f", to {100 / steps.crop:.3g}% of the side, and padded"
    crop *= steps.crop != 1 and steps.resize != "stretch"
    mean, std = (
        ", ".join(f"{value:.4g}" for value in values.flatten().tolist())
        for values in (normalize.mean, normalize.std)
    )
    scale = f"normalised with mean {mean} and std {std}" if normalize.active else "left in [0, 1]"
    return (
        f"Images are {steps.width} × {steps.height} px with {steps.channels} "
        f"channel{'s' * (steps.channels > 1)}, {scale}. "
        f"Other sizes are {_RESIZING[steps.resize]} ({steps.interpolation}{crop})."
    )
