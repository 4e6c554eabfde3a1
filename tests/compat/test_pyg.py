import pytest
import torch

from sidelong import Edges
from sidelong._cli.bench.edges import import_pyg
from sidelong.compat.pyg import TransformerConv

pyg = import_pyg()


def make_pair(device, *arguments, **options):
    theirs = pyg.nn.TransformerConv(*arguments, **options).to(device)
    ours = TransformerConv(*arguments, **options).to(device)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def make_graph(device, sources=40, targets=40):
    """With a hub, and with the last targets bare."""
    target = torch.cat([torch.randint(targets - 3, (200,)), torch.zeros(600, dtype=torch.int64)])
    return torch.stack([torch.randint(sources, (800,)), target]).to(device)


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


def test_what_it_cannot_do_is_an_error():
    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    with pytest.raises(ValueError, match="aggr must be 'add' or 'sum', got 'max'"):
        TransformerConv(6, 4, aggr="max")
    with pytest.raises(ValueError, match="edge_attr must be given"):
        TransformerConv(6, 4, edge_dim=2)(x, edge_index)
    with pytest.raises(ValueError, match=r"edge_index must be a dense int32 or int64 tensor, got torch\.sparse_coo"):
        TransformerConv(6, 4)(x, torch.eye(40).to_sparse())
