"""A guard is made to be passed on, so it holds none of the user's images unless it is told to."""

import torch

from advjury.detectors.jury import Jury
from advjury.errors import require
from advjury.experiment.context import Context
from advjury.support.image_copies import holds_copies, image_rows

_COMPARED = 256  # of each split; a detector that keeps images keeps some of these


def check_no_images(context: Context, jury: Jury) -> None:
    """Refuse a guard's `jury` if a user's detector in it keeps images that it learnt from."""
    splits, entries = context.splits, context.config.detectors.entries
    size = torch.Size(splits.shape).numel()
    for name, detector in jury.detectors.items():
        if context.config.guard.keep_images or not entries[name].spec.uses_user_code:
            continue
        state = detector.state_to_pass_on().values()
        if suspects := [tensor for tensor in state if len(image_rows(tensor, size))]:
            seen = (splits[split] for split in {"fit", detector.reference_split or "fit"})
            samples = (images.batch(slice(_COMPARED)).images for images in seen)
            require(
                not any(holds_copies(suspects, sample) for sample in samples),
                f"{name} keeps images that it learnt from, and whoever gets the guard would get "
                "them. Give the detector `input: features`, name another `guard.detector`, or set "
                "`guard.keep_images: true`. The run then goes on from here.",
            )
