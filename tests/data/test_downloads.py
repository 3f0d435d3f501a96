"""Downloads from a server on loopback, and data sets that are the same however they are stored."""

import hashlib
import io
import itertools
import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from advjury.data.load_data import SPLITS
from advjury.data.load_model import ModelConfig, find_checkpoint, load_model, model_settings
from advjury.datamodules import Data
from advjury.errors import InputError
from advjury.networks import build_network
from tests.data.test_load_data import write_official

NETWORK = build_network("lenet", (1, 28, 28), 10).eval()
torch.save(NETWORK.state_dict(), saved := io.BytesIO())
WEIGHTS = saved.getvalue()
CHECKSUM = f"#sha256={hashlib.sha256(WEIGHTS).hexdigest()}"


@pytest.fixture
def server(monkeypatch):
    """Yields the address of a server, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if "missing" in self.path:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()
            content = WEIGHTS[::-1] if "changed" in self.path else WEIGHTS
            return self.wfile.write(content[:1000] if "cut" in self.path else content)

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def files(folder):
    return [p.name for p in folder.rglob("*") if p.is_file() and p.suffix != ".lock"]


def test_a_checkpoint_is_downloaded_once_and_gives_the_networks_logits(server, tmp_path):
    (home, asked), data = server, Data("sample", data_dir=str(tmp_path / "new"))
    settings = model_settings(f"{home}/models/net.th?raw=1{CHECKSUM}")
    x = data.sources.sample(3, {})
    for _ in range(2):
        model = load_model(ModelConfig(**settings, architecture="lenet"), data.sources)
        torch.testing.assert_close(model.classifier(x), NETWORK(x))
    assert (asked, files(tmp_path)) == (["/models/net.th?raw=1"], ["net.th"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"missing.th{CHECKSUM}", "404.*save the file as"),
        (f"changed.th{CHECKSUM}", "another checksum"),
        (f"cut.th{CHECKSUM}", "could not be downloaded"),
        ("net.th", "needs the file's checksum"),
        (f"net.th{CHECKSUM[:-1]}", "needs the file's checksum"),
        (f"..{CHECKSUM}", "must end with the name of a file"),
    ],
    ids=lambda value: value[:12],
)
def test_a_failed_download_gives_the_cause_and_leaves_no_file(server, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        find_checkpoint(f"{server[0]}/{name}", tmp_path / "data")
    assert not files(tmp_path)


def test_another_file_of_that_name_is_neither_used_nor_replaced(server, tmp_path):
    (tmp_path / "net.th").write_text("mine")
    address = f"{server[0]}/net.th{CHECKSUM}"
    (path,) = {find_checkpoint(address, tmp_path) for _ in range(2)}
    assert (path.read_bytes(), path.suffix) == (WEIGHTS, ".th")
    assert ((tmp_path / "net.th").read_text(), server[1]) == ("mine", ["/net.th"])
    path.write_text("damaged")
    with pytest.raises(InputError, match="its checksum differs"):
        find_checkpoint(address, tmp_path)


@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar100", "svhn"])
def test_a_data_set_that_breaks_off_leaves_no_partial_archive(name, tmp_path, monkeypatch):
    class BreaksOff(io.BytesIO):
        length, url = 10**6, None

        def read(self, size=-1):
            if self.tell():
                raise urllib.error.URLError("no route")
            return super().read(size)

    def respond(request, **_):
        response = BreaksOff(b"begun")
        response.url = request.full_url
        return response

    monkeypatch.setattr("urllib.request.urlopen", respond)
    (tmp_path / "mine.gz").touch()
    with pytest.raises(InputError, match=r"could not be downloaded \(.*no route.*--data-dir"):
        Data(name, data_dir=str(tmp_path))["test"]
    assert files(tmp_path) == ["mine.gz"]


def test_content_order_gives_the_same_splits_from_torchvision_folders_and_arrays(
    tmp_path, monkeypatch
):
    (tmp_path / "official").mkdir()
    images, labels = write_official("cifar10", tmp_path / "official", monkeypatch)
    # torchvision reads five files of training images, and these are all alike.
    for part, pixels in (("train", [*~images] * 5), ("test", images)):
        for number, (image, label) in enumerate(zip(pixels, itertools.cycle(labels))):
            path = tmp_path / f"folders/cifar10/{part}/class{label}/{99 - number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(path)
    order = np.random.default_rng(1).permutation(len(images))
    arrays = {"x_test": images[order], "y_test": labels[order]}
    arrays |= {"x_train": np.concatenate([~images] * 5), "y_train": np.tile(labels, 5)}

    def fingerprints(source, folder, **settings):
        data = Data(source, data_dir=str(tmp_path / folder), **settings)
        batch = data["test"].batch(slice(None))
        for image, label in zip(batch.images.mul(255).round().numpy(), batch.labels, strict=True):
            assert labels[(images == image).all((1, 2, 3))].tolist() == [label]
        return tuple(data[split].fingerprint() for split in SPLITS)

    copies = [("cifar10", "official"), ("cifar10", "folders"), (arrays, "")]
    assert len({fingerprints(*copy, content_order=True) for copy in copies}) == 1
    assert len({fingerprints(*copy) for copy in copies}) == 3
