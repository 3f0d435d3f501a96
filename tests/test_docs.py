"""The manual: its links lead somewhere, and its commands and examples run."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import advjury
from advjury.attacks import load_suite
from advjury.datamodules import Data, ImageDataModule
from advjury.experiment import api
from advjury.experiment.config.layers import overlaid, with_bases
from advjury.networks import build_network
from advjury.support.imports import import_object
from advjury.support.yaml_files import parse_yaml
from tests.configs.test_studies import shrunk, write_inputs
from tests.data.test_load_data import write_official
from tests.helpers import ADVJURY, ROOT, command, free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [PAGES[0], ROOT / "docs/tutorial.md", *sorted((ROOT / "docs/how-to").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
SOURCE_FOLDERS = ("src", "callbacks", "configs", "datamodules", "lightning_modules")
SOURCES = [
    file
    for folder in (*SOURCE_FOLDERS, "benchmarks", "examples")
    for file in (ROOT / folder).rglob("*")
    if file.suffix in (".py", ".yaml", ".sbatch", ".jinja")
]

# These install things, need a cluster or measure time; other tests and the benchmarks cover them.
NOT_RUN = (
    "make ",
    "source ",
    "pip ",
    "sudo ",
    "python3 -m venv",
    "sbatch ",
    "torchrun ",
    "PYTHONPATH=",
    "python benchmarks/",
)
BRIEFLY = ["--trainer.max_epochs", "1", "--trainer.accelerator", "cpu", "--trainer.devices", "1"]
BRIEFLY += [f"--trainer.limit_{loop}_batches=2" for loop in ("train", "val", "test")]

NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=5):
        pool = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, classes)]
        super().__init__(nn.Conv2d(3, 4, 3), nn.ReLU(), *pool)

MyNet = Net
"""
FILES = {
    "nets.py": NET,
    "my_net.py": NET,
    "my_detectors.py": "def roughness(x):\n    return x.diff().abs().mean((1, 2, 3))\n",
    "my_package.py": "def my_attack(model, x, y):\n    return x + 0.01\n",
    "torchattacks.py": (
        "class VMIFGSM:\n    def __init__(self, model, eps):\n        self.eps = eps\n"
        "    def __call__(self, x, y):\n        return x + self.eps\n"
    ),
    "classes.txt": "\n".join("abcde"),
    "experiment.yaml": "base: quick\n",
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def without_code(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", page.read_text()):
        if link.startswith("https://"):
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_the_guides_the_results_and_the_reference():
    linked = re.findall(r"\]\((docs/[^)#]+)", PAGES[0].read_text())
    wanted = [page.relative_to(ROOT).as_posix() for page in GUIDES[1:]]
    assert {*wanted, "docs/results.md"} <= set(linked)
    assert any(link.startswith("docs/reference/") for link in linked)


def test_the_navigation_of_the_site_has_every_page():
    listed = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert {ROOT / "docs" / name for name in listed if name != CHANGELOG.name} == set(PAGES[1:])


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 26_000


def test_nothing_installs_advjury_from_a_package_index():
    from_an_index = re.compile(r"""pip3? install\s+(-\S+\s+)*\\?["']?advjury(?![\w/-])""")
    files = [*PAGES, CHANGELOG, *SOURCES]
    assert not [file for file in files if from_an_index.search(file.read_text())]


def test_the_pages_that_the_code_names_exist():
    named = {name for file in SOURCES for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).is_file()]


def shrink_every_run(monkeypatch):
    run = api.run_settings

    def briefly(name, settings, *rest):
        Path("data").mkdir(exist_ok=True)
        if settings["data"]["source"] in ("mnist", "svhn") or "cifar" in str(settings["data"]):
            write_inputs(settings, Path("data"), monkeypatch)
        return run(name, shrunk(settings, "data"), *rest)

    monkeypatch.setattr(api, "run_settings", briefly)


@contextmanager
def briefly_in(folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        shrink_every_run(monkeypatch)
        yield


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with a reader's own files."""
    folder, random = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    pictures = [f"photos/{kind}/{n}.png" for kind in "abcde" for n in range(12)]
    for name in (*pictures, "more/1.png", "images/1.png", "digit.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (12, 12, 3), np.uint8)).save(folder / name)
    shutil.copytree(folder / "photos", folder / "work/run")  # as photo_guard.py's `split` leaves it
    sources = Data(source="sample")["test"].batch(slice(2))
    np.savez(folder / "attacked.npz", images=sources.images.numpy(), ids=sources.ids.numpy())
    with briefly_in(folder):
        torch.save(import_object("nets.py:Net")().state_dict(), "best.ckpt")
    return folder


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A folder with `runs/demo`, as `make demo` leaves it."""
    with briefly_in(folder := tmp_path_factory.mktemp("demo")):
        advjury.run(guard={"detector": "fusion"})
    return folder


@pytest.fixture(scope="module")
def own_guard(prepared, tmp_path_factory):
    """A folder with `guard`, which is made of the reader's model, photos and detector."""
    with briefly_in(folder := shutil.copytree(prepared, tmp_path_factory.mktemp("own") / "reader")):
        rough = {"detector": "my_detectors.py:roughness", "direction": "higher"}
        classifier = {"model": "my_net.py:MyNet", "checkpoint": "best.ckpt"}
        sections = {"classifier": classifier, "detectors": ["margin", {"rough": rough}]}
        advjury.run(data="photos", out="own", guard={"detector": "rough"}, **sections)
        shutil.copytree("own/guard", "guard")
    return folder


def folders_for(page):
    """The fixtures whose files a page takes for granted. A guide may assume only `make demo`."""
    code = "".join(text for _, text in blocks(page))
    if page in GUIDES:
        needs = {"demo": "make demo" in page.read_text()}
    else:
        names_a_guard = re.search(r'"guard/?"|advjury \w+ guard\b|load\(path\b', code)
        needs = {"demo": "runs/demo" in code, "own_guard": names_a_guard}
    return ["prepared", *(name for name, needed in needs.items() if needed)]


def python_names():
    """The variables that the examples of reference pages use without making them."""
    batch = Data(source="sample")["test"].batch(slice(60))
    x, y, model = batch.images, batch.labels, build_network("lenet", (1, 28, 28), 10).eval()
    adversarial, dataset = torch.arange(60) % 2 == 1, TensorDataset(x, y)

    class Given(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
            self.first = self.second = lambda images: images.mean((1, 2, 3))

        def forward(self, images):
            return self.net(images)

        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, index):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def trainer(**settings):
        return Trainer(max_epochs=1, limit_train_batches=2, limit_val_batches=1, **settings)

    return {
        **dict.fromkeys(("x", "x_train", "x_new"), x),
        **dict.fromkeys(("y", "y_train"), y),
        **dict.fromkeys(("adversarial", "held_out_adversarial"), adversarial),
        **dict.fromkeys(("train_loader", "val_loader"), DataLoader(dataset, 30)),
        "advjury": advjury,
        "model": model,
        "classifier": advjury.Classifier(model),
        "dataset": dataset,
        "x_held_out": x.flip(2),
        "log_odds": torch.randn(5, 4),
        "probabilities": torch.rand(5, 4),
        "path": "guard",
        "MyNet": import_object("my_net.py:MyNet"),
        "roughness": import_object("my_detectors.py:roughness"),
        "images": ImageDataModule(images={"source": "sample"}),
        "trainer": trainer(),
        "Trainer": trainer,
        "LightningModule": Given,
        "ModelCheckpoint": ModelCheckpoint,
    }, batch


@contextmanager
def service():
    """Runs `advjury serve`, `curl` and `kill` as real processes, on a port that is free."""
    port, servers = str(free_port()), []

    def run(words):
        words = [word.replace("8000", port) for word in words if word != "&"]
        if words[0] == "advjury":
            servers.append(subprocess.Popen([*ADVJURY, *words[1:], "--port", port]))
            words = shlex.split(
                f"curl --retry 90 --retry-connrefused --retry-delay 1 {home}/health"
            )
        if words[0] == "curl":
            answer = json.loads(subprocess.check_output([*words, "--noproxy", "*"]))
            for row in answer if "-F" in words else [answer]:
                assert row.get("status") == "ok" or ("rejected" in row and "error" not in row)
        else:
            servers[-1].terminate()
            assert servers[-1].wait(60) == 0

    home = f"http://127.0.0.1:{port}"
    try:
        yield run
    finally:
        for server in servers:
            server.terminate()
            server.wait(60)


def run_line(line, monkeypatch, serve=None):
    words = shlex.split(line, comments=True)
    if not words or line.startswith(NOT_RUN):
        return
    if line.startswith(("advjury serve", "curl", "kill")):
        serve(words)
        return
    assert words[0] == "advjury" or words[:2] == ["python", "train.py"], line
    arguments = words[1 + (words[0] == "python") :]
    if arguments[0] in ("fit", "validate", "test", "predict"):
        if "cifar10" in line:
            write_official("cifar10", Path("data"), monkeypatch)
            arguments += [
                "--data.images",
                "{source: cifar10, fit: 4, calibration: 4, reference: 0}",
            ]
        arguments += BRIEFLY
    assert command(*arguments) == 0, line


def run_console(text, monkeypatch, capsys):
    """`$ cat` writes the file that it shows. Every other command must print what is shown."""
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", text, re.MULTILINE):
        program, *_, last = line.split()
        if program == "cat":
            Path(last).write_text(shown)
        elif program == "head":
            assert Path(last).read_text().startswith(shown)
        else:
            capsys.readouterr()
            run_line(line, monkeypatch)
            assert "".join(capsys.readouterr()).split() == shown.split()


@pytest.mark.slow
def test_a_run_on_class_folders_names_the_classes(own_guard, monkeypatch, capsys):
    monkeypatch.chdir(own_guard)
    code_flags = ["--model", "my_net.py:MyNet", "--member", "rough=my_detectors.py:roughness"]
    assert command("detect", "guard", "photos", *code_flags, "--format", "json") == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["class"] for row in rows] == ["abcde"[row["label"]] for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.stem)
def test_commands_and_examples_run(page, tmp_path, monkeypatch, capsys, request):
    """A block that opens with a comment such as `# knn.py` or `# mine.yaml` is saved as that file."""
    for fixture in folders_for(page):
        shutil.copytree(request.getfixturevalue(fixture), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "torchattacks", raising=False)
    shrink_every_run(monkeypatch)
    given, batch = python_names()
    names = {} if page in GUIDES else given
    serve = (stack := ExitStack()).enter_context(service())
    request.addfinalizer(stack.close)
    for number, (language, text) in enumerate(blocks(page)):
        if text.startswith("# /etc/"):  # another program's settings
            continue
        if saved := re.match(r"# (\w[\w-]*\.(?:py|yaml))\b", text):
            Path(saved[1]).write_text(text)
            if any(saved[1] in later for _, later in blocks(page)[number + 1 :]):
                continue  # that block runs it
        if language == "python":
            if "class KNN" in text:
                assert len(text.splitlines()) < 25
                Path("knn.py").write_text(text)
            exec(compile(text, f"{page.name}, block {number}", "exec"), names)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                run_line(line, monkeypatch, serve)
        elif language == "console":
            run_console(text, monkeypatch, capsys)
        elif language == "yaml" and "groups" in (settings := parse_yaml(text, page)):
            for group in load_suite(settings).groups:
                group.attack(
                    given["classifier"], type(batch)(*(v[:2] for v in vars(batch).values()))
                )
        elif language == "yaml":
            Path("mine.yaml").write_text(text)
            base = {} if "base" in settings else with_bases({"base": "smoke"}) | {"classifier": {}}
            base = base | {"detectors": ["fusion"], "data": {"source": "sample"}} if base else base
            rows = advjury.run(overlaid(base, with_bases(settings)), out=f"runs/block{number}")
            assert (
                rows
                or advjury.Guard.load(f"runs/block{number}", model="nets.py:Net").detector == "veto"
            )
        else:
            assert language == "text"
