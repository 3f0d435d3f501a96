"""A `.pt2` file runs no code of its own. Each planted piece would leave a file behind."""

import io
import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from advjury.data.load_model import ModelConfig, load_model
from advjury.data.sources import Sources
from advjury.errors import InputError
from advjury.networks.exported import exported_network

X = torch.rand(3, 1, 4, 4, generator=torch.Generator().manual_seed(0))
CODE = "open('ran', 'w')"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"first one": nn.Conv2d(1, 2, 3), "last": nn.Linear(8, 3)})
        self.scale = torch.tensor([1.0, 2.0, 3.0])

    def forward(self, x):
        with torch.no_grad():
            scale = self.scale * 2
        hidden = self.layers["first one"](x).reshape(x.shape[0] * 2, -1).view(x.shape[0], -1)
        return {"logits": torch.einsum("nk,k->nk", self.layers["last"](hidden), scale)}


class Touches:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.fixture(scope="module")
def exported():
    network, file = Net().eval(), io.BytesIO()
    sizes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(network, (X,), dynamic_shapes=sizes), file)
    with zipfile.ZipFile(file) as archive:
        return network, {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text(CODE)


def written(parts):
    with zipfile.ZipFile("net.pt2", "w") as archive:
        for name, content in parts.items():
            archive.writestr(f"net/{name}", content)
    return Path("net.pt2")


def pickled():
    torch.save(Touches(), file := io.BytesIO())
    return file.getvalue()


def planted(parts, where):
    parts, graph = dict(parts), json.loads(parts["models/model.json"])
    module = graph["graph_module"]
    weights = json.loads(parts["data/weights/model_weights_config.json"])
    match where:
        case "examples":
            parts["data/sample_inputs/model.pt"] = pickled()
        case "guards":
            graph["guards_code"] = [CODE]
        case "old weights":
            parts["data/weights/model.pt"] = pickled()
        case "weight":
            first = next(iter(weights["config"].values()))
            first["use_pickle"], parts[f"data/weights/{first['path_name']}"] = True, pickled()
        case "size":
            size = module["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]
            size["expr_str"] = f"({CODE}, {size['expr_str']})[1]"
        case "argument":
            module["module_call_graph"][0]["signature"]["forward_arg_names"] = [f"x={CODE}"]
        case "outputs":
            signature = module["module_call_graph"][0]["signature"]
            version, tree = json.loads(signature["out_spec"])
            tree["context"] = json.dumps([{"__enum__": True, "fqn": "planted:a", "name": "b"}])
            signature["out_spec"] = json.dumps([version, tree])
        case "operator":
            module["graph"]["nodes"][0]["target"] = "torch.ops.aten.from_file.default"
    parts["data/weights/model_weights_config.json"] = json.dumps(weights)
    return written(parts | {"models/model.json": json.dumps(graph)})


@pytest.mark.parametrize("where", ["nowhere", "examples", "guards"])
def test_what_a_network_does_not_need_is_left_out(exported, where):
    network = exported_network(planted(exported[1], where))
    torch.testing.assert_close(network(X[:2]), exported[0](X[:2]))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "where", ["old weights", "weight", "size", "argument", "outputs", "operator"]
)
@pytest.mark.parametrize("key", ["model", "checkpoint"])
def test_code_is_refused(exported, where, key):
    config = ModelConfig(**{key: str(planted(exported[1], where))})
    with pytest.raises(InputError, match="allow_pickle"):
        load_model(config, Sources.of(X))
    assert not Path("ran").exists()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[:, 0])[0][:, -1]


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_recurrent_layer_gets_only_the_batch_size_that_it_was_exported_with():
    network = Recurrent(4, 3, batch_first=True).eval()
    torch.export.save(torch.export.export(network, (X[:2],)), "net.pt2")
    torch.testing.assert_close(exported_network(Path("net.pt2"))(X), network(X))


def test_a_trusted_file_is_read_whole(exported):
    path = planted(exported[1], "size")
    load_model(ModelConfig(model=str(path), allow_pickle=True), Sources.of(X))
    assert Path("ran").exists()
