"""The layers where PyG is missing or fails to load. Each case is a process, as the classes are chosen on import."""

import os
import subprocess
import sys

import pytest
import torch

from support.pyg import make_graph, make_pair

LAYERS = [
    ("TransformerConv", {"heads": 2, "edge_dim": 5, "beta": True}),
    ("GATConv", {"heads": 2, "edge_dim": 5, "residual": True}),
    ("GATConv", {"in_channels": (6, 6), "heads": 2, "edge_dim": 5, "concat": False, "bias": False}),
    ("GATv2Conv", {"heads": 2, "edge_dim": 5, "residual": True}),
    ("GATv2Conv", {"heads": 2, "edge_dim": 5, "share_weights": True, "fill_value": 2.0}),
    ("PointTransformerConv", {}),
]

WITHOUT_PYG = """
import sys, pytest, torch
from sidelong.compat import pyg as drop_ins

for name, options, state, inputs, expected in torch.load(sys.argv[1]):
    lazy = dict(in_channels=-1 if options["in_channels"] == 6 else (-1, -1))
    for each in (options | lazy, options):
        layer = getattr(drop_ins, name)(**each)
        layer.load_state_dict(state)
        torch.testing.assert_close(layer(*inputs), expected)
    if name != "PointTransformerConv":
        torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(*inputs), expected)
    layer.reset_parameters()
    assert not any(torch.equal(x, state[key]) for key, x in layer.state_dict().items())
assert drop_ins.calls == dict(edge_attention=2, edge_gat=4, edge_gatv2=4, edge_softmax_sum=2)

with pytest.raises(ValueError, match="aggr must be 'add' or 'sum', got 'max'"):
    drop_ins.TransformerConv(6, 4, aggr="max")
with pytest.raises((TypeError, ValueError), match="edge_index must be a dense"):
    drop_ins.TransformerConv(6, 4)(inputs[0], torch.eye(40).to_sparse())
with pytest.raises((ImportError, OSError)):
    drop_ins.install()
"""


@pytest.mark.parametrize("failure", ["ModuleNotFoundError(name=__name__)", "OSError('undefined symbol')"])
def test_plain_modules_take_their_place(tmp_path, failure):
    cases = []
    for name, own in LAYERS:
        options = {"in_channels": 6, "out_channels": 4} | own
        _, theirs = make_pair("cpu", name=name, **options)
        graph = (make_graph("cpu"), torch.randn(800, 5)) if own else (torch.randn(40, 3), make_graph("cpu"))
        inputs = (torch.randn(40, 6), *graph)
        cases.append((name, options, theirs.state_dict(), inputs, theirs(*inputs).detach()))
    torch.save(cases, tmp_path / "cases.pt")
    (tmp_path / "torch_geometric.py").write_text(f"raise {failure}")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-c", WITHOUT_PYG, tmp_path / "cases.pt"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


WITHOUT_TORCHSCRIPT = """
import torch
vars(torch.jit).pop("script", None)
from sidelong.compat.pyg import TransformerConv
assert not hasattr(torch.jit, "script")

import torch_geometric
assert issubclass(TransformerConv, torch_geometric.nn.MessagePassing)
"""


def test_pyg_loads_on_a_pytorch_without_torchscript():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCHSCRIPT], check=True)
