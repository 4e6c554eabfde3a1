"""`PointTransformerConv` beside PyG's own layer."""

import pytest
import torch

from sidelong import Edges, record_kernels
from sidelong.compat.pyg import calls
from support.pyg import make_graph, make_pair, pyg

pytestmark = pytest.mark.usefixtures("uncounted")


def make_layers(device, channels=6, **options):
    """PyG's perceptron has a batch norm, so every edge that the layer feeds it counts."""
    networks = {"pos_nn": pyg.nn.MLP([3, 16, 8]), "attn_nn": pyg.nn.MLP([8, 16, 8])}
    return make_pair(device, channels, 8, name="PointTransformerConv", **networks | options)


def results_of(layer, x, pos, graph):
    out = layer(*(each if len(each) == 2 else each[0] for each in (x, pos)), graph)
    parameters = [parameter for _, parameter in sorted(layer.named_parameters())]
    return out, *torch.autograd.grad(out.sin().sum(), [*x, *pos, *parameters]), dict(layer.named_buffers())


def assert_same_results(layers, x, pos, graphs):
    found, expected = (results_of(layer, x, pos, graph) for layer, graph in zip(layers, graphs, strict=True))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def leaves(device, nodes, channels):
    return tuple(torch.randn(count, channels, device=device, requires_grad=True) for count in nodes)


@pytest.mark.parametrize(
    "options", [{}, {"add_self_loops": False}, {"pos_nn": None, "attn_nn": None}, {"flow": "target_to_source"}], ids=str
)
@pytest.mark.parametrize("nodes", [(40,), (40, 40), (49, 40)])
def test_equals_pygs_layer(each_device, options, nodes):
    device = each_device.device
    layers = make_layers(device, (6, 6) if len(nodes) == 2 else 6, **options)
    assert_same_results(layers, leaves(device, nodes, 6), leaves(device, nodes, 3), [make_graph(device)] * 2)
    assert calls == {"pyg:sizes" if "flow" in options and nodes == (49, 40) else "edge_softmax_sum": 1}


@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
def test_pads_reach_no_batch_norm(each_device, add_self_loops, hooked):
    device = each_device.device
    layers, x, pos = (
        make_layers(device, add_self_loops=add_self_loops),
        leaves(device, [40], 6),
        leaves(device, [40], 3),
    )
    if hooked:
        layers[0].register_message_forward_hook(lambda *_: None)
    edges = Edges.from_positions(pos[0], 8, radius=1.0)
    edge_index = torch.stack([edges.source, edges.target])[:, edges.source >= 0]
    assert edge_index.shape[1] < 40 * 8
    assert_same_results(layers, x, pos, [edges, edge_index])
    assert calls == {"pyg:hooks" if hooked else "edge_softmax_sum": 1}


def test_edges_with_no_pads_are_not_sorted_again(each_device):
    device = each_device.device
    layers, x, pos = make_layers(device, add_self_loops=False), leaves(device, [40], 6), leaves(device, [40], 3)
    edges = Edges.from_positions(pos[0], 8)
    with record_kernels() as kernels:
        assert_same_results(layers, x, pos, [edges, torch.stack([edges.source, edges.target]).flatten(1)])
    assert kernels
    assert not {"edge_counting_sort", "edge_read_indices"} & set(kernels)


def test_edges_with_no_counts_between_two_sets(each_device):
    device, edge_index = each_device.device, make_graph(each_device.device, 49, 40)
    layers, graphs = make_layers(device, (6, 6), add_self_loops=False), [Edges.from_edge_index(edge_index), edge_index]
    assert_same_results(layers, leaves(device, [49, 40], 6), leaves(device, [49, 40], 3), graphs)


def test_positions_of_other_points_are_an_error():
    layer, _ = make_layers("cpu")
    with pytest.raises(ValueError, match=r"pos must have x's sources and targets \(40, 40\), got \(39, 39\)"):
        layer(torch.randn(40, 6), torch.randn(39, 3), make_graph("cpu"))
