"""MEAD figures of the witness, novelty and the veto on features that a run has stored.

    python benchmarks/stored_features.py DIR --witness witness

DIR holds `fit/`, `calibration/` and `mead/`, with a `FeatureTable` for each group. Choose settings
with `--judge calibration`.
"""

import argparse
import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import torch

from advjury.detectors.jury import Jury
from advjury.detectors.p_values import knots
from advjury.evaluation.metrics import Classes, detection, threshold_at
from advjury.evaluation.protocols import Arm, examples, family
from advjury.experiment.config.detectors import Roster
from advjury.networks import Inpainter
from advjury.tables import FeatureTable

Tables, Thresholds = dict[str, list[FeatureTable]], dict[str, float]

DETECTORS = {
    "fusion": {},
    "fusion-witness": {
        "kind": "fusion",
        "members": ["margin", "nss", "mahalanobis", "fs", "dss", "witness"],
    },
    "fusion-one-pass": {"kind": "fusion", "members": "witnessed"},
    "witness": {},
    "novelty": {},
    "veto": {"members": ["witness", "fusion-one-pass", "novelty"]},
    "veto-attack-free": {"kind": "veto", "members": "attack-free"},
}


def fit(jury: Jury, names: Iterable[str], tables: Tables, use: Callable[[Arm], bool]) -> Thresholds:
    """Fit these detectors on the arms to `use`. Return all thresholds for 5% false alarms."""
    fitting, calibration = (
        {
            name: torch.cat([table.values[name][:, 0] for table in tables[split]])
            for name in jury.members
        }
        for split in ("fit", "calibration")
    )
    for name, detector in ((name, jury.detectors[name]) for name in names):
        if detector.head.needs_attacks:
            detector.fit(*examples(jury, name, tables["fit"], use))
        else:
            clean = jury.inputs(name, fitting)
            detector.fit(clean, torch.zeros(len(clean), dtype=torch.bool))
        detector.natural_ranks = knots(detector.score(jury.inputs(name, calibration)))
    return {
        name: threshold_at(natural_scores, 0.05)
        for name, natural_scores in jury.score(calibration).items()
    }


def judge(detectors: dict, tables: Tables, split: str) -> None:
    unused = {"inpainter": Inpainter(3), "witness": torch.nn.Identity()}  # no image is read
    whole = Roster(detectors).assemble(unused)
    listed = [name for name in detectors if name in whole.detectors]
    taught = [name for name in listed if whole.detectors[name].head.needs_attacks]
    juries = {frozenset(): (whole, fit(whole, listed, tables, bool))}
    figures = {name: ([], [], []) for name in detectors}
    for table in (table.without_noise() for table in tables[split]):
        for unseen, left_out in enumerate((frozenset(), frozenset(map(family, table.arms)))):
            if left_out not in juries:
                jury = copy.deepcopy(whole)
                juries[left_out] = (
                    jury,
                    fit(jury, taught, tables, lambda a, out=left_out: family(a) not in out),
                )
            jury, thresholds = juries[left_out]
            for name, scores in jury.score(table.values).items():
                negatives, positives = Classes.of(scores, table.fooled).flat
                if name in figures and len(positives):
                    figures[name][unseen].append(100 * detection(negatives, positives).auroc)
                    caught = 100 * float((positives > thresholds[name]).double().mean())
                    figures[name][2].extend([] if unseen else [caught])
    print(
        "| Detector | Caught | Mean | Worst group | Unseen: mean | Unseen: worst |\n|---"
        + "|---" * 5
        + "|"
    )
    for name, (seen, unseen, caught) in figures.items():
        cells = fmean(caught), fmean(seen), min(seen), fmean(unseen), min(unseen)
        print(f"| `{name}` | {' | '.join(f'{cell:.1f}' for cell in cells)} |")


def read(folder: Path, witness: str) -> Tables:
    """The tables of each split, with the named column as the witness's."""
    tables = {}
    for split in ("fit", "calibration", "mead"):
        tables[split] = [
            FeatureTable.load(p) for p in sorted((folder / split).rglob("*.safetensors"))
        ]
        for table in tables[split]:
            table.values["witness"] = table.values[witness]
    return tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--witness", default="witness", help="its name in the tables")
    parser.add_argument("--judge", choices=["mead", "calibration"], default="mead")
    options = parser.parse_args()
    with torch.no_grad():
        judge(DETECTORS, read(options.folder, options.witness), options.judge)


if __name__ == "__main__":
    main()
