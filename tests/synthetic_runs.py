"""Run folders made of invented score tables, for tests of the report."""

import torch

from advjury.support.storage import write_json
from advjury.tables import ScoreTable


def arm(attack="pgd", eps=8 / 255, norm="inf", **adaptive):
    name = "-".join(map(str, (attack, *adaptive.values())))
    return {"name": name, "attack": attack, "norm": norm, "eps": eps, **adaptive}


def table(suite, group, shifts, arms=None, images=40):
    """Natural scores lie in [0, 1], which is all accepted. `shifts` moves each arm's, by detector."""
    arms = arms or [arm()]
    natural = torch.linspace(0, 1, images, dtype=torch.float64)[:, None]
    yes = torch.ones(images, len(arms), dtype=torch.bool)
    about = {"fitted_on": "no attack", "calibration": [1.0, -1.0], "threshold": 1.0}
    return ScoreTable(
        group=group,
        budget=f"L{arms[0]['norm']} {arms[0]['eps']:.4g}",
        arms=arms,
        ids=torch.arange(images),
        correct=yes[:, 0],
        fooled=yes,
        stalled=~yes,
        harmless=yes[:, :0],
        examples=torch.randint(256, (2, 1 + len(arms), 3, 6, 8), dtype=torch.uint8),
        values={
            name: natural + torch.tensor([0, *arm_shifts]) for name, arm_shifts in shifts.items()
        },
        suite=suite,
        protocol="mead",
        keep_misclassified=True,
        detectors={name: dict(about) for name in shifts},
    )


def write_run(folder, tables, chosen, study=None, **settings):
    """A finished run whose guard uses the detector `chosen`."""
    paths = [f"{place}.safetensors" for place in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        table.save(folder / path)
    suite = {"leave_families_out": False, "transfer_from": None, "split": "test"}
    suites = {table.suite: suite for table in tables}
    defaults = {"seed": 0, "detectors": {}, "guard": {"detector": None}, "suites": suites}
    measured = [{"images": "clean", "rejected": 3, "of": 40}]
    about = {
        "name": folder.name,
        "tables": paths,
        "guard": {"detector": chosen, "false_alarm_rate": 0.05, "measured": measured},
        "study": study or {},
        "settings": defaults | settings,
        "costs": {chosen: 0.002},
        "environment": {"devices": "1 × CPU"},
    }
    write_json(folder / "run.json", about)
    return folder
