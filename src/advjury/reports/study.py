"""The `study` section says what a report shows beside an experiment's own figures."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Study:
    """An experiment may repeat a paper's study, which these settings describe.

    Args:
        title: One line that says which.
        differences: How this set-up differs from the published one.
        published: By suite and then by source, such as `AGREE, Table 2, ResNet-18`, and by detector
            and group (or `mean`): the published AUROC in percent.
        sweeps: By the name of a quantity, such as `disruption ratio`: its value in each detector
            that varies it. The report plots AUROC against it.
    """

    title: str = ""
    differences: str = ""
    published: dict[str, dict[str, dict[str, dict[str, float]]]] = field(default_factory=dict)
    sweeps: dict[str, dict[str, float]] = field(default_factory=dict)
