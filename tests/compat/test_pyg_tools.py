"""PyG's tools, and PyTorch's exporters, give with our layers what they give with PyG's."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import Tensor

from sidelong.compat import pyg as drop_ins
from sidelong.compat.pyg import TransformerConv, calls
from support.pyg import installed, make_graph, pyg

RELATIONS = [("author", "writes", "paper"), ("paper", "by", "author"), ("paper", "cites", "paper")]
METADATA = (["author", "paper"], RELATIONS)


OPERATIONS = {"TransformerConv": "edge_attention", "GATConv": "edge_gat", "GATv2Conv": "edge_gatv2"}
each_layer = pytest.mark.parametrize("name", OPERATIONS)
each_way = pytest.mark.parametrize("way", ["imported", "installed"])


class Model(torch.nn.Module):
    def __init__(self, kind, channels=6, heads=2):
        super().__init__()
        self.first, self.second = kind(channels, 4, heads=heads), kind(4 * heads, 4)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def assert_same_as_pygs(run, name="TransformerConv", way="imported"):
    """`run` takes the layer's class. PyG's goes first, since a subclass then inherits the code that PyG generates."""
    calls.clear()
    torch.manual_seed(0)
    expected = run(theirs := getattr(pyg.nn, name))
    ours = getattr(drop_ins, name)
    torch.manual_seed(0)
    with installed() if way == "installed" else nullcontext():
        found = run({"imported": ours, "installed": theirs, "subclassed": type("Subclass", (ours,), {})}[way])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def make_heterogeneous_graph(device):
    x = {"author": torch.randn(40, 5, device=device), "paper": torch.randn(50, 7, device=device)}
    return x, {relation: make_graph(device, len(x[relation[0]]), len(x[relation[2]])) for relation in RELATIONS}


@each_way
@each_layer
def test_to_hetero_with_lazy_sizes(each_device, name, way):
    def run(kind):
        kind = kind if name == "TransformerConv" else partial(kind, add_self_loops=False)
        model = pyg.nn.to_hetero(Model(kind, (-1, -1)), METADATA).to(each_device.device)
        out = model(*make_heterogeneous_graph(each_device.device))
        sum(each.sin().sum() for each in out.values()).backward()
        return out, {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_same_as_pygs(run, name, way)
    assert calls == {OPERATIONS[name]: 2 * len(RELATIONS)}


class OneLayer(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index)


def test_to_hetero_with_bases():
    """PyG's hook takes a message's last axis but one for the edges', so its own layer needs as many heads as edges."""
    x = {"author": torch.randn(3, 5), "paper": torch.randn(3, 7)}
    edge_index = {relation: torch.randint(3, (2, 2)) for relation in RELATIONS}

    def run(kind, heads=6):
        model = OneLayer(kind(6, 4, heads=heads))
        return pyg.nn.to_hetero_with_bases(model, METADATA, num_bases=2, in_channels={"x": 6})(x, edge_index)

    assert_same_as_pygs(run)
    assert calls == {"pyg:hooks": 2}
    for kind in (pyg.nn.TransformerConv, TransformerConv):
        with pytest.raises(ValueError, match="Number of messages"):
            run(kind, heads=2)


@each_layer
@pytest.mark.parametrize("way", ["imported", "installed", "subclassed"])
@pytest.mark.parametrize(("algorithm", "path"), [("GNNExplainer", "pyg:explain"), ("AttentionExplainer", "pyg:hooks")])
def test_explainers(name, way, algorithm, path):
    def run(kind):
        model, x, edge_index = Model(kind), torch.randn(40, 6), make_graph("cpu")
        explainer = pyg.explain.Explainer(
            model,
            getattr(pyg.explain, algorithm)(**({"epochs": 3} if algorithm == "GNNExplainer" else {})),
            explanation_type="model",
            model_config={"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"},
            edge_mask_type="object",
        )
        mask = explainer(x, edge_index).edge_mask
        assert mask.std() > 0
        return mask, explainer.get_masked_prediction(x, edge_index, edge_mask=mask), model(x, edge_index)

    assert_same_as_pygs(run, name, way)
    assert calls[path] > 0
    assert calls[OPERATIONS[name]] == 4  # before the explanation, and after it


def script(model, _):
    return torch.jit._script.script(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "export",
    [
        pytest.param(lambda model, example: torch.export.export(model, example).module(), id="export"),
        pytest.param(lambda model, example: torch.export.export(model, example, strict=True).module(), id="strict"),
        # PyTorch 2.16 has TorchScript under its private names only.
        pytest.param(lambda model, example: torch.jit._trace.trace(model, example), id="trace"),
        pytest.param(script, id="script"),
    ],
)
@each_way
@each_layer
def test_an_exported_model_takes_other_edges(export, name, way):
    if export is script and name != "TransformerConv":
        pytest.skip("PyG 2.8 cannot script its own GAT layers")

    def run(kind):
        exported = export(Model(kind), (torch.randn(40, 6), make_graph("cpu")))
        return exported(torch.randn(40, 6), make_graph("cpu"))

    assert_same_as_pygs(run, name, way)
