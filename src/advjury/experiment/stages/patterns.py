"""The stage that learns the patterns of a group's universal attacks."""

from torch import Tensor

from advjury.attacks import Group
from advjury.datamodules.attacked import classifier_inputs
from advjury.datamodules.cache import arm_behaviours
from advjury.experiment.context import Context
from advjury.experiment.stage_record import Stage

_PATTERNS = "patterns.safetensors"


def with_patterns(context: Context, place: tuple[str, ...], group: Group, split: str) -> Group:
    """Return `group` with a pattern for each universal attack, which rank zero learns once for all.

    Each `split` that is attacked has its own draws, so no detector is tested on a pattern it has met.
    """
    if not group.unfitted:
        return group
    classifier, shape = context.classifier, context.splits.shape
    learners = Group(group.name, group.unfitted).seeded(context.config.seed, split)
    images = context.splits.for_patterns[: learners.examples]

    def learn(stage: Stage) -> dict[str, Tensor]:
        with context.runner.console.status(stage.name):
            batch = images.batch(slice(None)).to(context.device)
            return learners.learn_patterns(classifier, batch)

    inputs = classifier_inputs(classifier, shape) | {"images": images.fingerprint()}
    inputs |= arm_behaviours(learners, classifier, shape)
    stage = Stage(("patterns", *place, group.name), learners.describe(), inputs, [_PATTERNS])
    stage.work = learn
    return group if context.runner.run(stage).rehearsed else group.with_patterns(stage.tensors())
