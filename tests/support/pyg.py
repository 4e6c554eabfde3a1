"""PyG itself, and the layers and graphs that the tests of its drop-in share."""

import torch

from sidelong._cli.bench.edges import import_pyg
from sidelong.compat.pyg import TransformerConv

pyg = import_pyg()


def make_pair(device, *arguments, **options):
    """Our layer and PyG's, with the same weights."""
    theirs = pyg.nn.TransformerConv(*arguments, **options).to(device)
    ours = TransformerConv(*arguments, **options).to(device)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def make_graph(device, sources=40, targets=40):
    """With a hub, and with the last targets bare."""
    target = torch.cat([torch.randint(targets - 3, (200,)), torch.zeros(600, dtype=torch.int64)])
    return torch.stack([torch.randint(sources, (800,)), target]).to(device)
