"""PyG itself, and the layers and graphs that the tests of its drop-ins share."""

import copy
from contextlib import contextmanager

import torch

from sidelong._cli.bench.edge_peers import import_pyg
from sidelong.compat import pyg as drop_ins

pyg = import_pyg()


def make_pair(device, *arguments, name="TransformerConv", **options):
    """Our layer and PyG's, with the same weights."""
    theirs = getattr(pyg.nn, name)(*arguments, **options).to(device)
    ours = getattr(drop_ins, name)(*arguments, **copy.deepcopy(options)).to(device)
    if getattr(theirs, "bias", None) is not None:
        torch.nn.init.normal_(theirs.bias)  # it starts at zero
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@contextmanager
def installed():
    drop_ins.install()
    try:
        yield
    finally:
        drop_ins.uninstall()


def make_graph(device, sources=40, targets=40):
    """With a hub, and with the last targets bare."""
    target = torch.cat([torch.randint(targets - 3, (200,)), torch.zeros(600, dtype=torch.int64)])
    return torch.stack([torch.randint(sources, (800,)), target]).to(device)
