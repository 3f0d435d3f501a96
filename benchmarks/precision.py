"""What lower precision costs: the attacks' strength in 16 bits, and detectors' AUROC in TF32.

    python benchmarks/precision.py attacks --device cuda
    python benchmarks/precision.py detectors --out FOLDER

The model and images are those of `cifar10-cpu`.
docs/reference/gpu.md says where each precision is used.

On a CPU, `attacks` imitates tensor cores with float16 activations and factors, and float32 sums.
`detectors` imitates TF32 by cutting factors to 10 bits, which errs more than rounding does, and
fits the heads anew for each precision.
"""

import argparse
import fnmatch
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import cifar10
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import advjury
from advjury.attacks import (
    APGD,
    BIM,
    FAB,
    MIFGSM,
    PGD,
    CarliniWagner,
    DeepFool,
    HopSkipJump,
    Square,
    norms,
)
from advjury.attacks.engine.running import predict
from advjury.data.load_model import ModelConfig, load_model
from advjury.detectors.jury import Jury
from advjury.detectors.registry import CLASSES

aten = torch.ops.aten
PRODUCTS = (aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm)
PRODUCTS += (aten.conv2d, aten.linear, aten.matmul)  # inference mode does not take these apart
GROUPS = ["l1-5", "l2-0.125", "linf-0.03125", "cw2", "deepfool"]
NETWORKS = ("inpainter", "libre", "score_network", "witness")
ATTACKS = {
    "pgd-linf": PGD(eps=1 / 255, steps=20),
    "pgd-gini": PGD(eps=1 / 255, steps=20, loss="gini"),
    "bim-kl": BIM(eps=1 / 255, steps=20, loss="kl"),
    "pgd-l2": PGD(norm="2", eps=0.1, steps=20),
    "pgd-l1": PGD(norm="1", eps=3, steps=20),
    "apgd": APGD(eps=1 / 255, steps=20),
    "mi-fgsm": MIFGSM(eps=1 / 255),
    "square": Square(queries=200),
    "deepfool": DeepFool(),
    "cw": CarliniWagner(steps=30, rounds=2),
    "fab": FAB(norm="2", steps=15, candidates=2),
    "hop": HopSkipJump(steps=30, probes=10, max_probes=100),
}


class TensorCores(TorchDispatchMode):
    """On a CPU, products as a GPU makes them: factors of 10 bits, summed in float32.

    Most CPUs take a hundred times as long for float16's own kernels, and none has TF32.
    """

    def __init__(self, tf32: bool = False) -> None:
        super().__init__()
        self.tf32 = tf32

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind = args[0].dtype if operation.overloadpacket in PRODUCTS else None
        if kind == torch.half:
            results = operation(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {})
            return tree_map_only(Tensor, Tensor.half, results)
        if kind == torch.float32 and self.tf32:
            args = tree_map_only(Tensor, lambda t: _truncated(t) if t.ndim > 1 else t, args)
        return operation(*args, **kwargs or {})


def _truncated(values: Tensor) -> Tensor:
    """To 10 bits of mantissa. Rounding to the nearest, as some kernels do, errs less."""
    return (values.view(torch.int32) & -(1 << 13)).view(torch.float32)


def attacks(options: argparse.Namespace) -> None:
    data = cifar10.splits(options)
    exact, half, auto = (
        load_model(
            ModelConfig(**cifar10.CLASSIFIER, precision=precision), data.sources
        ).classifier.to(options.device)
        for precision in ("float32", "float16", "auto")
    )
    batch = data["test"].batch(slice(options.images)).to(options.device)
    correct = predict(exact, batch.images).argmax(1) == batch.labels
    x, y = batch.images[correct], batch.labels[correct]
    rough = auto if options.bfloat16 else half
    precision = rough.precisions(x.shape[1:])[0]
    print(f"{len(x)} images. Success in percent and median distance: float32, then {precision}")
    for name, attack in ATTACKS.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in options.rows):
            continue
        if options.bfloat16 and not attack.tolerates_bfloat16:
            continue
        cells = []
        for classifier in (exact, rough):
            with TensorCores() if classifier is half and x.is_cpu else nullcontext():
                found = attack(classifier, x, y)
            fooled = predict(exact, found).argmax(1) != y
            distance = norms.size(found - x, attack.norm).where(fooled, torch.inf).median()
            median = f", {distance:.4g}" if attack.ball[1] is None else ""
            cells.append(f"{100 * fooled.float().mean():.1f}{median}")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def detectors(options: argparse.Namespace) -> None:
    """The same attacked images twice, on the calibration split: the test split chooses nothing."""
    suite = {"base": "mead-light", "only": GROUPS, "split": "calibration", "images": options.images}
    files = {"source": options.source, "data_dir": options.data_dir}
    brief = {"images": 1000, "epochs": 2, "validations": 1}
    sections = {
        "data": files | {"calibration": options.images, "fit": 400, "reference": 300},
        "classifier": {"precision": "float16"},
        "trainer": {"accelerator": options.device.type, "devices": 1},
        "shallow": {"images": 500, "epochs": 200},
        **dict.fromkeys(NETWORKS, brief),
        "detectors": {"eps": {}},
        "reference_images": 1000,
        "cache_attacks": str(options.out / "attacks"),
        "fitting": {"base": "mixture", "images": 20},
        "guard": {"detector": "margin", "images": 1},
        "suites": [{"mead": suite}],
    }
    aurocs, features, cpu = [], Jury.features, options.device.type == "cpu"
    for tf32 in (True, False):
        for kind in (candidate for candidate in CLASSES.values() if not candidate.wraps_code):
            kind.tolerates_tf32 = tf32

        def rounded(*given: Any, tf32: bool = tf32 and cpu) -> Any:
            with TensorCores(tf32):
                return features(*given)

        Jury.features = rounded if cpu else features
        out = options.out / ("tf32" if tf32 else "float32")
        for stage in () if tf32 else ("shallow", *NETWORKS, "reference"):
            shutil.copytree(options.out / "tf32" / stage, out / stage, dirs_exist_ok=True)
        with TensorCores() if cpu else nullcontext():
            rows = advjury.run("cifar10-cpu", out=out, **sections)
        aurocs.append({(row["detector"], row["cell"]): 100 * row["auroc"] for row in rows})
    print("The largest and the mean change of AUROC over the groups, in points")
    for name in dict.fromkeys(name for name, _ in aurocs[0]):
        changes = [abs(v - aurocs[1][key]) for key, v in aurocs[0].items() if key[0] == name]
        print(f"| `{name}` | {max(changes):.3f} | {sum(changes) / len(changes):.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=["attacks", "detectors"])
    cifar10.add_arguments(parser)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument(
        "--rows", nargs="+", default=["*"], help=f"patterns for {', '.join(ATTACKS)}"
    )
    parser.add_argument("--bfloat16", action="store_true", help="on a CPU with those instructions")
    parser.add_argument("--out", type=Path, default=Path("runs/precision"))
    options = parser.parse_args()
    (attacks if options.table == "attacks" else detectors)(options)


if __name__ == "__main__":
    main()
