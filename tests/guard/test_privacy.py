"""What is made to be passed on holds neither the user's images nor their folders."""

import shutil

import pytest
import skops.io
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import OneClassSVM

import advjury
from advjury import Guard
from advjury.detectors import Custom, Detector
from advjury.errors import InputError
from advjury.support.image_copies import holds_copies
from advjury.support.private_paths import without_folders
from advjury.tables import ScoreTable
from tests.helpers import command
from tests.kills import contents
from tests.odd_models import EXPERIMENT, Net, examples
from tests.synthetic_runs import table, write_run

PIXELS, ATTACKED = examples(60)[0].flatten(1), torch.arange(60) % 2 == 1


def fitted(estimator):
    return Custom(estimator, "higher").fit(PIXELS, ATTACKED)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        IsolationForest(n_estimators=3),
        make_pipeline(StandardScaler(), LogisticRegression()),
        HistGradientBoostingClassifier(max_iter=2),
        MLPClassifier((4,), max_iter=5),
        CalibratedClassifierCV(LogisticRegression(), cv=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_an_estimator_is_passed_on_without_its_images(estimator):
    detector, received = fitted(estimator), Custom(estimator, "higher")
    state = detector.state_to_pass_on()
    stored = b"".join(tensor.numpy().tobytes() for tensor in state.values())
    assert not any(row.numpy().tobytes() in stored for row in (*PIXELS, *PIXELS.double()))
    received.load_state_dict(state)
    assert torch.equal(received.score(PIXELS), detector.score(PIXELS))


@pytest.mark.parametrize(
    "estimator",
    [OneClassSVM(), KNeighborsClassifier(), make_pipeline(StandardScaler(), OneClassSVM())],
)
def test_an_estimator_that_memorises_does_not_hide_the_images(estimator):
    assert torch.equal(fitted(estimator).state_to_pass_on()["head.examples"], PIXELS)


def test_a_stored_estimator_names_no_code():
    state = fitted(LogisticRegression()).state_to_pass_on()
    theirs = skops.io.dumps(make_pipeline(FunctionTransformer(shutil.which), LogisticRegression()))
    received = Custom(LogisticRegression(), "higher")
    received.load_state_dict(state | {"head.packed": torch.tensor(list(theirs)).byte()})
    with pytest.raises(InputError, match="Untrusted"):
        received.score(PIXELS)


def run(out, detector, **guard):
    sizes = {"source": examples(300), "held_out": 200, "reference": 20}
    sections = {"detectors": {"mine": detector}, "guard": {"detector": "mine", **guard}}
    advjury.run(EXPERIMENT | sections, model=Net(), data=sizes, out=out)


def test_a_runs_guard_and_report_hold_no_image_and_no_folder(tmp_path):
    (tmp_path / "code.py").write_text("from sklearn.ensemble import IsolationForest as Forest")
    forest = {"detector": f"{tmp_path}/code.py:Forest", "init_args": {"n_estimators": 3}}
    run(tmp_path / "run", forest | {"direction": "lower"})
    sent = shutil.copytree(tmp_path / "run/guard", tmp_path / "sent")
    shutil.copy(tmp_path / "run/report.html", sent)
    stored, images = b"".join(contents(sent).values()), examples(300)[0]
    assert str(tmp_path).encode() not in stored and b".../code.py:Forest" in stored
    assert not any(image.numpy().tobytes() in stored for image in images)
    scores = ScoreTable.load(tmp_path / "run/scores/s/g/scores.safetensors")
    guard = Guard.load(sent, Net, {"mine": IsolationForest})
    torch.testing.assert_close(guard(images[scores.ids]).score, scores.values["mine"][:, 0])


class Nearest(Detector):
    reference_split = "reference"

    def reference(self, seen, labels):
        return {"images": seen.images}

    def prepare(self, rows, labels):
        self.bank = rows["images"] * 255

    def extract(self, seen):
        return torch.cdist(seen.images.flatten(1) * 255, self.bank.flatten(1)).amin(1)


@pytest.mark.parametrize(
    "detector",
    [
        {"detector": Nearest},
        pytest.param({"detector": OneClassSVM, "direction": "lower"}, marks=pytest.mark.slow),
    ],
)
def test_a_guard_that_needs_the_images_is_written_only_on_request(tmp_path, detector):
    with pytest.raises(InputError, match=r"mine keeps images.*keep_images"):
        run(tmp_path, detector)
    assert contents(tmp_path / "guard").keys() == {"stage.json"}
    run(tmp_path, detector, keep_images=True)
    Guard.load(tmp_path, Net, {"mine": detector["detector"]})


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/ann/my photos/best.ckpt", ".../best.ckpt"),
        ("~/secret/nets.py:Net", ".../nets.py:Net"),
        ("/home/ann/photos/", ".../photos/"),
        ("hf:/home/ann/vit", "hf:.../vit"),
        ("Logger(save_dir='/home/ann/logs')", "Logger(save_dir='.../logs')"),
        ("file:///home/ann/my photos/a.npz", "file:.../a.npz"),
        ("file://laptop/home/ann/a.npz", "file:.../a.npz"),
        ("Logger(uri='file:///home/ann/mlruns')", "Logger(uri='file:.../mlruns')"),
        ("../../ann/secret/a.npz", ".../a.npz"),
        ("hf:./../ann/vit", "hf:.../vit"),
        ("Logger(save_dir='../../ann/logs')", "Logger(save_dir='.../logs')"),
        ("~ann/secret/a.npz", ".../a.npz"),
        (
            "https://a.org/b/net.pt?token=secret&of=/ann/#sha256=1f",
            "https://a.org/b/net.pt#sha256=1f",
        ),
        ("Logger(uri='HTTP://ann:p@ss@a.org/b@c?secret')", "Logger(uri='HTTP://a.org/b@c')"),
        *((text, text) for text in (".../a.npz", "a..b/c", "see https://a.org/b/c")),
        *((text, text) for text in ("8/255", "data/a.npz", "https://a.org/b/c", "1 / 2", "a/b")),
    ],
)
def test_only_paths_that_leave_the_folder_are_cut_down(text, shown):
    assert without_folders({text: [text]}) == {shown: [shown]}


def test_keys_that_are_cut_down_alike_keep_their_values():
    shown = without_folders({"/ann/fog": 1, "/bob/fog": 2, 3: 4})
    assert shown == {".../fog": 1, ".../fog (2)": 2, 3: 4}


def test_a_comparison_shows_no_folder(tmp_path):
    runs = [
        write_run(tmp_path / f"secret-{n}/{n}", [table("s", "g", {"a": [1]})], "a", data=data)
        for n, data in enumerate([{"source": "/secret/a.npz"}, ["/secret/b.npz"]])
    ]
    assert command("report", *runs, "--out", tmp_path / "a", "--markdown", tmp_path / "b") == 0
    for text in ((tmp_path / name).read_text(encoding="utf-8") for name in "ab"):
        assert "secret" not in text and ".../a.npz" in text


def test_a_report_without_images(tmp_path):
    page = write_run(tmp_path, [table("s", "g", {"a": [1]})], "a") / "report.html"
    assert command("report", tmp_path) == 0 and b"data:image" in page.read_bytes()
    assert command("report", tmp_path, "--no-images") == 0
    assert b"data:image" not in page.read_bytes() and b"<svg" in page.read_bytes()


def test_images_are_found_with_their_channels_last():
    x, others = torch.rand(2, 5, 3, 8, 6, generator=torch.Generator().manual_seed(0))
    assert holds_copies([(255 * x.movedim(1, 3)).byte()], x)
    assert not holds_copies([others.movedim(1, 3)], x)
