"""`install()` inside PyG's own models."""

import copy
import pickle

import pytest
import torch

from sidelong.compat import pyg as drop_ins
from sidelong.compat.pyg import calls
from support.pyg import installed, make_graph, pyg

NAMES = ["GATConv", "GATv2Conv", "PointTransformerConv", "TransformerConv"]


pytestmark = pytest.mark.usefixtures("uncounted")


@pytest.mark.parametrize(("v2", "operation"), [(False, "edge_gat"), (True, "edge_gatv2")])
def test_a_model_that_exists_takes_the_kernels_until_it_is_undone(each_device, v2, operation):
    device = each_device.device
    model = pyg.nn.GAT(6, 16, num_layers=3, out_channels=5, heads=4, v2=v2, edge_dim=2).to(device)
    x, edge_index, edge_attr = torch.randn(40, 6, device=device), make_graph(device), torch.randn(800, 2, device=device)

    def step(model):
        out = model(x, edge_index, edge_attr=edge_attr)
        return out, *torch.autograd.grad(out.sin().sum(), list(model.parameters()))

    expected = step(model)
    with installed():
        for each in (model, copy.deepcopy(model)):
            torch.testing.assert_close(step(each), expected, atol=1e-4, rtol=1e-4)
        saved = pickle.dumps(model)
    assert b"sidelong" not in saved
    torch.testing.assert_close(step(pickle.loads(saved)), expected, atol=1e-4, rtol=1e-4)
    assert calls == {operation: 6}


def test_either_call_may_be_repeated():
    def classes():
        return [dict(vars(getattr(pyg.nn, name))) for name in NAMES]

    before = classes()
    drop_ins.uninstall()
    with installed(), installed():
        assert all(each["forward"] is not old["forward"] for each, old in zip(classes(), before, strict=True))
    assert classes() == before


def test_the_other_two_layers():
    x, pos, edge_index = torch.randn(40, 6), torch.randn(40, 3), make_graph("cpu")
    first, second = pyg.nn.PointTransformerConv(6, 4), pyg.nn.TransformerConv(4, 4, heads=2)
    expected = second(first(x, pos, edge_index), edge_index)
    with installed():
        torch.testing.assert_close(second(first(x, pos, edge_index), edge_index), expected)
    assert calls == {"edge_softmax_sum": 1, "edge_attention": 1}


def test_a_users_subclass_keeps_what_it_replaces():
    class Wrapped(pyg.nn.GATConv):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index).relu()

    class Unweighted(pyg.nn.GATConv):
        def message(self, x_j, alpha):
            return x_j

    x, edge_index = torch.randn(40, 6), make_graph("cpu")
    for layer in (Wrapped(6, 4), Unweighted(6, 4)):
        expected = layer(x, edge_index)
        with installed():
            torch.testing.assert_close(layer(x, edge_index), expected)
    assert calls == {"edge_gat": 1, "pyg:override": 1}
