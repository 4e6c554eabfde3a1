"""PyTorch Geometric's attention layers.

Where PyG can be imported they are subclasses of its own. Elsewhere they are plain modules, which do not need it.
"""

from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch

from sidelong.compat.pyg._forward import calls

__all__ = ["GATConv", "GATv2Conv", "PointTransformerConv", "TransformerConv", "calls", "install", "uninstall"]


def _can_import_pyg() -> bool:
    # PyG 2.8 scripts two of its pooling classes as it loads, and PyTorch 2.16 has no `torch.jit.script`. Giving up
    # for that would hand plain modules to a program that supplies the function later, and then uses PyG's tools.
    lend_script = patch.object(torch.jit, "script", lambda each: each, create=True)
    try:
        with nullcontext() if hasattr(torch.jit, "script") else lend_script:
            import_module("torch_geometric")
    except Exception:  # a PyG that does not suit this PyTorch fails in many ways
        return False
    return True


if TYPE_CHECKING or not _can_import_pyg():
    from sidelong.compat.pyg._standalone import GATConv, GATv2Conv, PointTransformerConv, TransformerConv
else:
    from sidelong.compat.pyg._subclasses import GATConv, GATv2Conv, PointTransformerConv, TransformerConv


def install() -> None:
    """Makes PyG's own four classes run on sidelong, in the models that exist and in later ones. It needs PyG."""
    from sidelong.compat.pyg._subclasses import OURS, for_torchscript

    for theirs, ours in OURS.items():
        theirs.forward, theirs.__prepare_scriptable__ = ours.forward, for_torchscript


def uninstall() -> None:
    """Undoes `install()`, if it is in force."""
    from sidelong.compat.pyg._subclasses import OURS, PYG_FORWARD

    for theirs, ours in OURS.items():
        if theirs.forward is ours.forward:
            theirs.forward = PYG_FORWARD[theirs]
            del theirs.__prepare_scriptable__
