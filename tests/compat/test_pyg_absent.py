"""`TransformerConv` where PyG is missing or fails to load. Each case is a process, as the class is chosen on import."""

import os
import subprocess
import sys

import pytest
import torch

from support.pyg import make_graph, pyg

OPTIONS = {"in_channels": 6, "out_channels": 4, "heads": 2, "edge_dim": 5, "beta": True}

WITHOUT_PYG = f"""
import sys, pytest, torch, sidelong
from sidelong.compat.pyg import TransformerConv, calls

assert TransformerConv.__bases__ == (torch.nn.Module,)
state, x, edge_index, edge_attr, expected = torch.load(sys.argv[1])
for in_channels in (-1, 6):
    layer = TransformerConv(**{OPTIONS} | dict(in_channels=in_channels))
    layer.load_state_dict(state)
    torch.testing.assert_close(layer(x, edge_index, edge_attr), expected)
assert calls == dict(edge_attention=2)
compiled = torch.compile(layer, fullgraph=True, backend="eager")
torch.testing.assert_close(compiled(x, sidelong.Edges.from_edge_index(edge_index, 40, 40), edge_attr), expected)

with pytest.raises(ValueError, match="aggr must be 'add' or 'sum', got 'max'"):
    TransformerConv(6, 4, aggr="max")
with pytest.raises((TypeError, ValueError), match="edge_index must be a dense"):
    layer(x, torch.eye(40).to_sparse(), edge_attr)
"""


@pytest.mark.parametrize("failure", ["ModuleNotFoundError(name=__name__)", "OSError('undefined symbol')"])
def test_the_plain_module_takes_its_place(tmp_path, failure):
    theirs = pyg.nn.TransformerConv(**OPTIONS)
    inputs = (torch.randn(40, 6), make_graph("cpu"), torch.randn(800, 5))
    torch.save((theirs.state_dict(), *inputs, theirs(*inputs).detach()), tmp_path / "case.pt")
    (tmp_path / "torch_geometric.py").write_text(f"raise {failure}")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-c", WITHOUT_PYG, tmp_path / "case.pt"]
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
