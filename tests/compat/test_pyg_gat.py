"""`GATConv` and `GATv2Conv` beside PyG's own layers."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from sidelong import Edges
from sidelong._cli.measure import peak_bytes
from sidelong._edge_order import LiveEdges
from sidelong.compat import pyg as drop_ins
from sidelong.compat.pyg import calls
from support.pyg import make_graph, make_pair, pyg

OPERATIONS = {"GATConv": "edge_gat", "GATv2Conv": "edge_gatv2"}
each_layer = pytest.mark.parametrize("name", OPERATIONS)
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


pytestmark = pytest.mark.usefixtures("uncounted")


def results_of(layer, x, edge_index, edge_attr=None, **options):
    leaves = [each for each in (*x, edge_attr) if each is not None]
    torch.manual_seed(1)
    features = x if len(x) == 2 else x[0]
    out, (graph, weights) = layer(features, edge_index, edge_attr, return_attention_weights=True, **options)
    parameters = [parameter for _, parameter in sorted(layer.named_parameters())]
    loss = out.sin().sum() + weights.square().sum()
    graph = graph.source if isinstance(graph, Edges) else graph
    return out, graph, weights, *torch.autograd.grad(loss, [*leaves, *parameters], materialize_grads=True)


def leaf(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


@each_layer
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 4, "edge_dim": 5, "residual": True},
        {"heads": 3, "edge_dim": 5, "concat": False, "bias": False, "residual": True, "negative_slope": 0.05},
        {"heads": 2, "edge_dim": 5, "add_self_loops": False},
    ],
)
@pytest.mark.parametrize("nodes", [(40,), (40, 49), (49, 40)])
def test_equals_pygs_layer(each_device, name, options, nodes):
    device, channels = each_device.device, (12, 7)[: len(nodes)]
    ours, theirs = make_pair(device, channels if len(nodes) == 2 else 12, 10, name=name, **options)
    x = tuple(leaf(device, *shape) for shape in zip(nodes, channels, strict=True))
    # PyG fails to average the features for its self loops if an edge ends at a target that gets none.
    targets = min(nodes) if "residual" in options else nodes[-1]
    arguments = (x, make_graph(device, nodes[0], targets), leaf(device, 800, 5) if "edge_dim" in options else None)
    assert_close(results_of(ours, *arguments), results_of(theirs, *arguments))
    assert calls == {OPERATIONS[name]: 1}


@each_layer
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("fill_value", ["mean", "add", "min", "max", "mul", 0.5, None, torch.arange(9.0)], ids=str)
def test_features_of_the_self_loops(each_device, name, flow, fill_value):
    device = each_device.device
    ours, theirs = make_pair(device, 6, 4, name=name, heads=2, edge_dim=9, fill_value=fill_value, flow=flow)
    edge_index = torch.randint(35, (2, 150), device=device)
    edge_index[:, :3] = 5
    edge_attr = leaf(device, 150, 9)
    edge_attr.data[:3] = torch.inf  # an inverse distance
    arguments = ((leaf(device, 40, 6),), edge_index, edge_attr)
    assert_close(results_of(ours, *arguments), results_of(theirs, *arguments))
    assert calls == {OPERATIONS[name]: 1}


@each_layer
def test_other_forms_of_the_inputs(each_device, name):
    device = each_device.device
    ours, theirs = make_pair(device, 6, 4, name=name, heads=2, edge_dim=1)
    x, edge_index, lengths = torch.randn(40, 6, device=device), make_graph(device), torch.rand(800, device=device)
    expected = theirs(x, edge_index, lengths)
    for graph in (edge_index.int(), pyg.EdgeIndex(edge_index), Edges.from_edge_index(edge_index)):
        assert_close(ours(x, graph, lengths), expected)
    assert_close(ours(x, edge_index), theirs(x, edge_index))
    assert_close(ours(x, edge_index[:, :0], lengths[:0]), theirs(x, edge_index[:, :0], lengths[:0]))
    assert_close(
        ours(x, edge_index, return_attention_weights=False),
        theirs(x, edge_index, None, *[None] * (name == "GATConv"), False),
    )
    lazy = getattr(drop_ins, name)(-1, 4, heads=2, edge_dim=1).to(device)
    lazy.load_state_dict(theirs.state_dict())
    assert_close(lazy(x, edge_index, lengths), expected)
    assert set(calls) == {OPERATIONS[name]}


@pytest.mark.parametrize("size", [None, (40, 30)])
def test_gat_with_no_features_of_the_targets(each_device, size):
    device = each_device.device
    ours, theirs = make_pair(device, (6, 5), 4, name="GATConv", heads=2)
    arguments = ((leaf(device, 40, 6), None), make_graph(device, 40, 30))
    assert_close(results_of(ours, *arguments, size=size), results_of(theirs, *arguments, size=size))
    assert calls == {"edge_gat": 1}


@pytest.mark.parametrize("frozen", [(), ("x", "lin."), ("att_src", "att_dst"), ("x", "lin.", "att_src", "att_dst")])
@pytest.mark.parametrize("edge_dim", [None, 5])
@pytest.mark.parametrize("as_table", [False, True])
def test_gat_with_terms_that_the_library_makes(each_device, frozen, edge_dim, as_table):
    device, shape = each_device.device, (40, 7) if as_table else (280,)
    options = {"heads": 3, "edge_dim": edge_dim, "add_self_loops": False, "dropout": 0.3}
    ours, theirs = make_pair(device, 6, 4, name="GATConv", **options)
    edge_index = torch.randint(40, (2, 280), device=device)
    edges = Edges(*edge_index.flip(0).unflatten(1, shape), 40, 40)
    inputs = {"x": leaf(device, 40, 6), "edge_attr": leaf(device, 280, 5)}

    def results(layer, graph, edge_attr):
        named = sorted((inputs | dict(layer.named_parameters())).items())
        leaves = [each for name, each in named if each.requires_grad_(not name.startswith(frozen)).requires_grad]
        torch.manual_seed(1)
        out = layer(inputs["x"], graph, edge_dim and edge_attr)
        first = torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True, materialize_grads=True)
        recorded = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True, materialize_grads=True)
        return out, first, torch.autograd.grad(sum(x.square().mean() for x in recorded), leaves, materialize_grads=True)

    expected = results(theirs, edge_index, inputs["edge_attr"])
    assert_close(results(ours, edges, inputs["edge_attr"].unflatten(0, shape)), expected, atol=1e-3)


@each_layer
def test_asking_for_the_weights_changes_no_bit_of_the_output(each_device, name):
    layer, _ = make_pair(each_device.device, 6, 40, name=name, heads=2)
    arguments = (torch.randn(40, 6, device=each_device.device), make_graph(each_device.device))
    assert torch.equal(layer(*arguments, return_attention_weights=True)[0], layer(*arguments))


def test_gatv2_with_shared_weights(each_device):
    ours, theirs = make_pair(each_device.device, 6, 4, name="GATv2Conv", heads=2, share_weights=True)
    arguments = ((leaf(each_device.device, 40, 6),), make_graph(each_device.device))
    assert_close(results_of(ours, *arguments), results_of(theirs, *arguments))


@each_layer
def test_dropout_drops_what_pygs_does_on_a_graph_without_loops(each_device, name):
    ours, theirs = make_pair(each_device.device, 6, 4, name=name, heads=2, dropout=0.4)
    edge_index = make_graph(each_device.device)
    arguments = ((leaf(each_device.device, 40, 6),), edge_index[:, edge_index[0] != edge_index[1]])
    found = results_of(ours, *arguments)
    assert_close(found, results_of(theirs, *arguments))
    assert 0.3 < found[2].eq(0).float().mean() < 0.5
    assert_close(results_of(ours.eval(), *arguments), results_of(theirs.eval(), *arguments))


@each_layer
@pytest.mark.parametrize("edge_dim", [None, 5])
def test_training_on_forces(each_device, name, edge_dim):
    device = each_device.device
    x, edge_index = leaf(device, 40, 6), make_graph(device)
    inputs = [x] if edge_dim is None else [x, leaf(device, 800, edge_dim)]

    def gradients(layer):
        forces = torch.autograd.grad(layer(x, edge_index, *inputs[1:]).sin().sum(), inputs, create_graph=True)
        leaves = [*inputs, *(p for _, p in sorted(layer.named_parameters()))]
        return torch.autograd.grad(sum(each.square().sum() for each in forces), leaves)

    assert_close(*map(gradients, make_pair(device, 6, 4, name=name, heads=2, edge_dim=edge_dim)))
    assert calls == {OPERATIONS[name]: 1}


@each_layer
@pytest.mark.parametrize("trained", ["att", "lin", "bias"])
def test_frozen_parameters(each_device, name, trained):
    x, edge_index = torch.randn(40, 6, device=each_device.device), make_graph(each_device.device)

    def gradients(layer):
        leaves = [p for key, p in sorted(layer.named_parameters()) if p.requires_grad_(trained in key).requires_grad]
        return torch.autograd.grad(layer(x, edge_index).sin().sum(), leaves)

    assert_close(*map(gradients, make_pair(each_device.device, 6, 4, name=name, heads=2)))


@each_layer
@pytest.mark.memcheck
@pytest.mark.parametrize("nodes", [0, 2100])
def test_one_node_gives_the_gradients_of_the_operator(any_backend, name, nodes):
    """With a graph of the backward pass, the layer takes the operator, and PyTorch sums the bias's gradient."""
    device, dtype = any_backend.device, any_backend.dtype
    layer = make_pair(device, 6, 5, name=name, heads=4, dropout=0.2)[0].to(dtype)
    x, grad = any_backend.randn(nodes, 6).requires_grad_(), any_backend.randn(20, nodes).T
    out = layer(x, torch.randint(max(nodes, 1), (2, 3 * nodes), device=device))
    assert out.grad_fn.name() == "_GatLayerBackward"
    direct, recorded = (
        torch.autograd.grad(out, [x, *layer.parameters()], grad, retain_graph=True, create_graph=records)
        for records in (False, True)
    )
    assert_close(direct, recorded, rtol=max(1e-4, torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GATConv", {"bias": False}),
        ("GATv2Conv", {"bias": False}),
        ("TransformerConv", {"root_weight": False}),
        ("PointTransformerConv", {}),
    ],
)
def test_the_output_may_be_changed_in_place(each_device, name, options):
    device = each_device.device
    x, edge_index = leaf(device, 40, 6), make_graph(device)
    positions = [torch.rand(40, 3, device=device)] if name == "PointTransformerConv" else []
    layers = make_pair(device, 6, 4, name=name, **options)
    assert_close(*(torch.autograd.grad(layer(x, *positions, edge_index).exp_().sum(), x) for layer in layers))


@each_layer
@pytest.mark.parametrize("bias", [False, True])
def test_autocast_is_as_close_to_float32_as_pygs(each_device, name, bias):
    device = each_device.device
    ours, theirs = make_pair(device, 16, 8, name=name, heads=4, edge_dim=5, bias=bias)
    arguments = (torch.randn(40, 16, device=device), make_graph(device), torch.randn(800, 5, device=device))
    exact = theirs(*arguments)
    with torch.autocast(device, torch.bfloat16):
        found, expected = ours(*arguments), theirs(*arguments)
    assert found.dtype == expected.dtype
    assert 0 < (found - exact).norm() < 2 * (expected - exact).norm()


@each_layer
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_padded_edges_give_the_same_on_both_paths(each_device, name, add_self_loops):
    device = each_device.device
    layer, _ = make_pair(device, 6, 4, name=name, heads=2, edge_dim=5, add_self_loops=add_self_loops)
    edges = Edges.from_neighbors(torch.randint(-1, 9, (9, 7), device=device), 9)
    arguments = (layer, (leaf(device, 9, 6),), edges, leaf(device, 9, 7, 5))
    fused = results_of(*arguments)
    layer.register_edge_update_forward_hook(lambda *_: None)
    assert_close(results_of(*arguments), fused)
    assert calls == {OPERATIONS[name]: 1, "pyg:hooks": 1}


@each_layer
def test_self_loops_follow_edges_that_change_in_place(each_device, name):
    """As those that were built in a CUDA graph do at each replay."""
    ours, theirs = make_pair(each_device.device, 6, 4, name=name)
    x = torch.randn(40, 6, device=each_device.device)
    edges = LiveEdges.from_edge_index(make_graph(x.device), 40, 40)
    for _ in range(2):
        source, target = edge_index = make_graph(x.device)
        edges.refresh(target, source)
        assert_close(ours(x, edges), theirs(x, edge_index))


@each_layer
@pytest.mark.parametrize("fill_value", ["mean", 0.5])
@torch.no_grad()
def test_a_cuda_graph_takes_new_edges(gpu, name, fill_value):
    ours, theirs = make_pair("cuda", 6, 4, name=name, edge_dim=5, fill_value=fill_value)
    x, edge_index, edge_attr = torch.randn(40, 6, device="cuda"), make_graph("cuda"), torch.randn(800, 5, device="cuda")
    ours(x, edge_index, edge_attr)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ours(x, edge_index, edge_attr)
    edge_index.copy_(make_graph("cuda"))
    graph.replay()
    assert_close(out, theirs(x, edge_index, edge_attr))


def test_a_hook_on_gats_linear_layer_of_the_edges_runs():
    layers = make_pair("cpu", 6, 4, name="GATConv", heads=2, edge_dim=5)
    arguments = (torch.randn(40, 6), make_graph("cpu"), torch.randn(800, 5))
    for layer in layers:
        layer.lin_edge.register_forward_hook(lambda _, __, out: out.tanh())
    assert_close(*(layer(*arguments) for layer in layers))
    assert calls == {"edge_gat": 1}


@each_layer
def test_forward_mode_and_other_reductions_take_pygs_path(name):
    x, edge_index, edge_attr = torch.randn(40, 6), make_graph("cpu"), torch.randn(800, 5)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        assert_close(*(forward_ad.unpack_dual(each(dual, edge_index)) for each in make_pair("cpu", 6, 4, name=name)))
    layers = make_pair("cpu", 6, 4, name=name, edge_dim=5, fill_value="amax")
    assert_close(*(layer(x, edge_index, edge_attr) for layer in layers))
    assert calls == {"pyg:forward_mode": 1, "pyg:fill_value": 1}


@each_layer
@pytest.mark.parametrize("sorted_first", [False, True])
def test_one_compiled_program_takes_any_graph(each_device, name, sorted_first):
    device = each_device.device
    ours, theirs = make_pair(device, 6, 4, name=name, heads=2, edge_dim=5)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for nodes, count, stance in ((40, 800, "default"), (55, 701, "fail_on_recompile")):
        x, edge_attr = leaf(device, nodes, 6), leaf(device, count, 5)
        edge_index = torch.randint(nodes, (2, count), device=device)
        with torch.compiler.set_stance(stance):
            found = compiled(x, Edges.from_edge_index(edge_index) if sorted_first else edge_index, edge_attr)
        outputs = (found, theirs(x, edge_index, edge_attr))
        assert_close(*((out, *torch.autograd.grad(out.sin().sum(), [x, edge_attr])) for out in outputs))


@pytest.mark.parametrize(("name", "edge_dim"), [("GATConv", None), ("GATConv", 2), ("GATv2Conv", None)])
def test_no_tensor_has_edges_times_channels(name, edge_dim):
    layer, x = getattr(drop_ins, name)(8, 64, heads=2, edge_dim=edge_dim), torch.randn(100, 8)
    arguments = (x, torch.randint(100, (2, 20_000)), edge_dim and torch.randn(20_000, edge_dim))
    assert peak_bytes(lambda: layer(*arguments).sum().backward(), x.device) < 20_000 * 128 * 4 / 2


@each_layer
def test_bad_input_is_an_error(name):
    layer, x, edge_index = getattr(drop_ins, name)(6, 4, edge_dim=2), torch.randn(40, 6), make_graph("cpu")
    with pytest.raises(ValueError, match=r"edge_attr must have shape \[800, edge_dim\], got \[799, 2\]"):
        layer(x, edge_index, torch.randn(799, 2))
    with pytest.raises(ValueError, match="at position"):
        layer(x[:30], Edges.from_edge_index(edge_index))
    for bad in (40, -2):  # a self loop is no excuse
        edge_index[:, 7] = bad
        with pytest.raises(ValueError, match=f"got {bad} at position 7"):
            layer(x, edge_index)
