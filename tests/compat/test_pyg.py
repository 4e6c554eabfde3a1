"""`TransformerConv` beside PyG's own layer."""

import copy
import pickle

import pytest
import torch

from sidelong import Edges
from sidelong.compat.pyg import TransformerConv, calls
from support.pyg import make_graph, make_pair, pyg

pytestmark = pytest.mark.usefixtures("uncounted")


def results_of(layer, x, edge_index, edge_attr):
    leaves = [each for each in (*x, edge_attr) if each is not None]
    out, (_, weights) = layer(x if len(x) == 2 else x[0], edge_index, edge_attr, return_attention_weights=True)
    names, parameters = zip(*sorted(layer.named_parameters()), strict=True)
    loss = out.sin().sum() + weights.square().sum()
    return out, weights, *torch.autograd.grad(loss, [*leaves, *parameters], materialize_grads=True), len(names)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 4, "edge_dim": 5, "beta": True},
        {"heads": 3, "edge_dim": 5, "beta": True, "concat": False, "bias": False},
        {"heads": 2, "root_weight": False, "flow": "target_to_source"},
    ],
)
@pytest.mark.parametrize("channels", [(12,), (12, 7)])
def test_equals_pygs_layer(each_device, options, channels):
    device = each_device.device
    ours, theirs = make_pair(device, channels if len(channels) == 2 else channels[0], 10, **options)
    x = tuple(torch.randn(40 + 9 * i, size, device=device, requires_grad=True) for i, size in enumerate(channels))
    edge_attr = torch.randn(800, 5, device=device, requires_grad=True) if "edge_dim" in options else None
    arguments = (x, make_graph(device), edge_attr)
    torch.testing.assert_close(results_of(ours, *arguments), results_of(theirs, *arguments), atol=1e-4, rtol=1e-4)
    assert calls == {"edge_attention": 1}


def test_training_on_forces(each_device):
    device = each_device.device
    x, edge_index = torch.randn(40, 6, device=device, requires_grad=True), make_graph(device)
    edge_attr = torch.randn(800, 5, device=device)

    def gradients(layer):
        (forces,) = torch.autograd.grad(layer(x, edge_index, edge_attr).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), [x, *(p for _, p in sorted(layer.named_parameters()))])

    ours, theirs = make_pair(device, 6, 4, heads=2, edge_dim=5)
    torch.testing.assert_close(gradients(ours), gradients(theirs), atol=1e-4, rtol=1e-4)
    assert calls == {"edge_attention": 1}


def test_other_forms_of_the_inputs(each_device):
    device = each_device.device
    ours, theirs = make_pair(device, 6, 4, heads=2)
    x, edge_index = torch.randn(40, 6, device=device), make_graph(device)
    expected = theirs(x, edge_index)
    torch.testing.assert_close(ours(x, Edges.from_edge_index(edge_index)), expected)
    torch.testing.assert_close(ours(x, pyg.EdgeIndex(edge_index)), expected)
    added = torch.randn(800, 2, 4, device=device)
    torch.testing.assert_close(ours(x, edge_index, added), theirs(x, edge_index, added))
    lazy = TransformerConv(-1, 4, heads=2).to(device)
    lazy.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(lazy(x, edge_index), expected)


def test_dropout_drops_what_pygs_does(each_device):
    ours, theirs = make_pair(each_device.device, 6, 4, heads=2, dropout=0.4)
    x, edge_index = torch.randn(40, 6, device=each_device.device), make_graph(each_device.device)
    outputs = []
    for layer in (ours, theirs):
        torch.manual_seed(3)
        outputs.append(layer(x, edge_index))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(ours.eval()(x, edge_index), theirs.eval()(x, edge_index))
    assert not torch.allclose(ours(x, edge_index), outputs[0])


def test_it_is_pygs_layer_with_the_same_initial_weights():
    layers = []
    for kind in (TransformerConv, pyg.nn.TransformerConv):
        torch.manual_seed(0)
        layers.append(kind((6, 5), 4, heads=2, edge_dim=3, beta=True))
    assert isinstance(layers[0], pyg.nn.TransformerConv)
    assert repr(layers[0]) == repr(layers[1])
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("reason", "options", "dtype"),
    [
        ("aggr", {"aggr": "max"}, torch.float32),
        ("aggr", {"aggr": pyg.nn.MeanAggregation()}, torch.float32),
        ("decomposed_layers", {"decomposed_layers": 2, "out_channels": 2}, torch.float32),
        ("features", {}, torch.float64),
        ("out_channels", {"out_channels": 1025}, torch.float32),
    ],
)
def test_what_the_kernels_cannot_express_takes_pygs_path(reason, options, dtype):
    options = {"out_channels": 4} | options
    ours, theirs = (layer.to(dtype) for layer in make_pair("cpu", 6, **options))
    arguments = ((torch.randn(40, 6, dtype=dtype, requires_grad=True),), make_graph("cpu"), None)
    torch.testing.assert_close(results_of(ours, *arguments), results_of(theirs, *arguments))
    assert calls == {f"pyg:{reason}": 1}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_adjacency(layout):
    ours, theirs = make_pair("cpu", 6, 4, heads=2)
    x, adjacency = torch.randn(40, 6), (torch.rand(40, 40) < 0.2).float().to_sparse(layout=layout)
    torch.testing.assert_close(ours(x, adjacency), theirs(x, adjacency))
    assert calls == {"pyg:sparse": 1}


@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
@pytest.mark.parametrize("kind", ["pre_hook", "hook"])
def test_a_hook_runs_until_it_is_removed(step, kind):
    layer, seen = TransformerConv(6, 4), []
    handle = getattr(layer, f"register_{step}_forward_{kind}")(lambda *_: seen.append(step))
    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    hooked = layer(x, edge_index)
    handle.remove()
    torch.testing.assert_close(layer(x, edge_index), hooked)
    assert seen == [step]
    assert calls == {"pyg:hooks": 1, "edge_attention": 1}


def test_a_subclass_keeps_the_kernels_unless_it_replaces_a_step():
    class Renamed(TransformerConv):
        pass

    class Doubled(TransformerConv):
        def update(self, inputs):
            return 2 * inputs

    class Tripled(TransformerConv):
        def propagate(self, *arguments, **options):
            return 3 * super().propagate(*arguments, **options)

    _, theirs = make_pair("cpu", 6, 4, root_weight=False)
    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    for factor, kind in enumerate((Renamed, Doubled, Tripled), 1):
        layer = kind(6, 4, root_weight=False)
        layer.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(layer(x, edge_index), factor * theirs(x, edge_index))
    assert calls == {"edge_attention": 1, "pyg:override": 2}


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("edge_dim", [5, None])
def test_padded_edges_give_the_same_on_both_paths(each_device, flow, edge_dim):
    device = each_device.device
    layer = TransformerConv(6, 4, heads=2, edge_dim=edge_dim, flow=flow).to(device)
    edges = Edges.from_neighbors(torch.randint(-1, 9, (9, 7), device=device), 9)
    edge_attr = torch.randn((9, 7, 5) if edge_dim else (4,), device=device, requires_grad=True)
    arguments = (layer, (torch.randn(9, 6, device=device, requires_grad=True),), edges, edge_attr)
    fused = results_of(*arguments)
    layer.register_message_forward_hook(lambda *_: None)
    torch.testing.assert_close(results_of(*arguments), fused, atol=1e-4, rtol=1e-4)
    assert calls == {"edge_attention": 1, "pyg:hooks": 1}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_keep_the_kernels(duplicate):
    ours, theirs = make_pair("cpu", 6, 4)
    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    torch.testing.assert_close(duplicate(ours)(x, edge_index), theirs(x, edge_index))
    assert calls == {"edge_attention": 1}


@pytest.mark.parametrize("sorted_first", [True, False])
def test_compiled_code_runs_the_kernels(each_device, sorted_first):
    ours, theirs = make_pair(each_device.device, 6, 4, heads=2, beta=True)
    x, edge_index = torch.randn(40, 6, device=each_device.device), make_graph(each_device.device)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    out = compiled(x, Edges.from_edge_index(edge_index, 40, 40) if sorted_first else edge_index)
    torch.testing.assert_close(out, theirs(x, edge_index))
    assert "sidelong" in "".join(graphs)


def test_compiled_code_obeys_a_replaced_step():
    class Halved(TransformerConv):
        def update(self, inputs):
            return inputs / 2

    ours, theirs = make_pair("cpu", 6, 4, root_weight=False)
    layer = Halved(6, 4, root_weight=False)
    layer.load_state_dict(theirs.state_dict())
    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    torch.compiler.reset()
    expected, edges = theirs(x, edge_index), Edges.from_edge_index(edge_index, 40, 40)
    torch.testing.assert_close(torch.compile(ours, backend="eager")(x, edges), expected)
    torch.testing.assert_close(torch.compile(layer, backend="eager")(x, edges), expected / 2)
    ours.update = lambda inputs: inputs / 4  # after it was compiled
    torch.testing.assert_close(torch.compile(ours, backend="eager")(x, edges), expected / 4)


def test_bad_input_is_an_error():
    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    with pytest.raises(ValueError, match=r"dropout must be from 0 to 1, got -0\.5"):
        TransformerConv(6, 4, dropout=-0.5)
    with pytest.raises(ValueError, match="edge_attr must be given"):
        TransformerConv(6, 4, edge_dim=2)(x, edge_index)
    with pytest.raises(TypeError, match="x must be a tensor, got NoneType"):
        TransformerConv(6, 4)(None, edge_index)
