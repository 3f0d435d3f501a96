"""How a guard does on photos that its run never saw: false alarms, and attacks caught.

    python benchmarks/photo_guard.py split photos/ --out work
    advjury run quick --set classifier=timm/resnet18.a1_in1k data=work/run --out work/quick
    python benchmarks/photo_guard.py judge work/quick --out work

`photos/` has a folder for each class. docs/results.md has the method.
"""

import argparse
import io
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image, ImageFilter
from timm.data import ImageNetInfo
from torch import Tensor, nn

from advjury import Classifier, Guard
from advjury.attacks import FGSM, PGD, TIFGSM, Attack, DeepFool, Group, Patch
from advjury.attacks.engine.running import predict
from advjury.guard.harmless import edit_pictures
from advjury.networks.loading.hubs import look_up
from advjury.support.batches import ImageBatch
from advjury.support.image_files import find_images
from advjury.support.storage import fingerprint, read_tensors, write_tensors

PATCH_SIDE = 48


def split(options: argparse.Namespace) -> None:
    """Copy some photos to `judged`, and a draw of the others to `run`."""
    files = find_images([options.path], [])
    random.Random(0).shuffle(files)
    judged, rest = files[: options.judged], files[options.judged :]
    random.Random(options.draw).shuffle(rest)
    for name, chosen in (("judged", judged), (options.name, rest[: options.photos])):
        for file in chosen:
            target = options.out / name / file.relative_to(options.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def as_jpeg(picture: Image.Image) -> Image.Image:
    picture.save(file := io.BytesIO(), "JPEG", quality=50)
    return Image.open(file)


def harmless_sets(x: Tensor) -> dict[str, Tensor]:
    """Return the photos after changes, most of which are stronger than those that a run allows for."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    sets = {"clean": x, "noise 2/255": x + noise * 2 / 255, "noise 8/255": x + noise * 8 / 255}
    sets["JPEG 50"] = edit_pictures(x, as_jpeg)
    sets["blur 1.2"] = edit_pictures(x, lambda photo: photo.filter(ImageFilter.GaussianBlur(1.2)))
    sets["sharpened"] = edit_pictures(x, lambda photo: photo.filter(ImageFilter.SHARPEN))
    sets["40% darker"] = 0.6 * x
    return {name: (255 * images.clamp(0, 1)).round() / 255 for name, images in sets.items()}


def surrogate_for(guard: Guard, name: str) -> Classifier:
    """Return a published ImageNet model, with only the guard's classes if those are WordNet ids."""
    entry, ids = look_up(name, pretrained=True), ImageNetInfo().label_names()
    network, names = entry.download(), list(guard.class_names.values())
    if names and set(names) <= set(ids):
        select = nn.Linear(len(ids), len(names), bias=False)
        select.weight.data = torch.eye(len(ids))[[ids.index(name) for name in names]]
        network = nn.Sequential(network, select)
    return Classifier(network, entry.mean, entry.std)


def attacks_on(guard: Guard, x: Tensor, surrogate: str) -> dict[str, Callable[[], Tensor]]:
    """Return a function for each attack, which makes its versions of the photos `x`."""
    classifier = guard.classifier
    batch = ImageBatch(torch.arange(len(x)), predict(classifier, x).argmax(1), x)

    def in_8_bits(attack: Attack) -> Callable[[], Tensor]:
        group = Group("", {"": attack}, quantize=True)
        return lambda: group.attack(classifier, batch).variants[:, 0]

    transferred = TIFGSM(eps=16 / 255, momentum=1)
    return {
        "FGSM 2/255": in_8_bits(FGSM(eps=2 / 255)),
        "PGD 1/255": in_8_bits(PGD(eps=1 / 255)),
        "PGD 8/255": in_8_bits(PGD(eps=8 / 255)),
        "margin PGD 2/255": in_8_bits(PGD(eps=2 / 255, loss="margin")),
        "DeepFool": in_8_bits(DeepFool(candidates=3)),
        "patch": in_8_bits(Patch(area=PATCH_SIDE**2, steps=20)),
        "TI-FGSM, transferred": lambda: transferred(surrogate_for(guard, surrogate), x),
    }


def attacked_sets(guard: Guard, x: Tensor, options: argparse.Namespace) -> dict[str, Tensor]:
    """Return each attack's 8-bit images that change the label. They are kept for the next guard."""
    key = fingerprint(guard.classifier.fingerprint(), x, options.surrogate)
    path, labels = (
        options.out / f"attacks-{key}.safetensors",
        predict(guard.classifier, x).argmax(1),
    )
    stored = read_tensors(path)[0] if path.exists() else {}
    attacks = attacks_on(guard, x, options.surrogate)
    for name in (name for name in attacks if name not in stored):
        pixels = (255 * attacks[name]()).round().byte()
        stored[name] = pixels[predict(guard.classifier, pixels / 255).argmax(1) != labels]
        write_tensors(path, stored, {})
    return {name: stored[name] / 255 for name in attacks if len(stored[name])}


def judge(options: argparse.Namespace) -> None:
    """Print the percentage of each set that the guard rejects."""
    guard = Guard.load(options.path, model=options.model)
    x = torch.stack(
        [guard.preprocessing.read(f) for f in find_images([options.out / "judged"], [])]
    )
    chosen = x[
        torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: options.attacked]
    ]
    attacks = attacked_sets(guard, chosen, options)
    print(f"{guard.detector}, set to {guard.false_alarm_rate:.0%} false alarms")
    shares = {}
    for name, images in (harmless_sets(x) | attacks).items():
        shares[name] = 100 * guard(images).rejected.double().mean().item()
        print(f"{name:24}{shares[name]:5.0f}% of {len(images)}", flush=True)
    caught = [shares.pop(name) for name in attacks]
    print(f"Caught: mean {sum(caught) / len(caught):.1f}%, worst {min(caught):.0f}%")
    print(f"False alarms: clean {shares['clean']:.0f}%, worst {max(shares.values()):.0f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("step", choices=["split", "judge"])
    parser.add_argument("path", type=Path, help="the photos to split, or the guard to judge")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--judged", type=int, default=100, help="photos that are set aside")
    parser.add_argument("--photos", type=int, help="of the others, for the run; by default all")
    parser.add_argument("--draw", type=int, default=0, help="the seed that chooses those")
    parser.add_argument("--name", default="run", help="their folder")
    parser.add_argument("--attacked", type=int, default=48, help="of the judged photos")
    parser.add_argument("--surrogate", default="timm/resnet50.a1_in1k")
    parser.add_argument("--model", help="the import path of your own model's class")
    options = parser.parse_args()
    (split if options.step == "split" else judge)(options)


if __name__ == "__main__":
    main()
