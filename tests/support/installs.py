"""Takes back what a drop-in's `install()` does to the process, so that one test cannot decide another."""

import sys
from contextlib import contextmanager

from sidelong.compat import megatron
from sidelong.compat._after_import import _Watcher


@contextmanager
def undoing_megatron_install():
    """It restores Megatron's classes only if they were loaded before the block."""
    softmax, attention = (sys.modules.get(name) for name in (megatron._SOFTMAX, megatron._ATTENTION))
    targets = [
        (softmax and softmax.FusedScaleMaskSoftmax, "forward_fused_softmax"),
        (attention, "FusedScaleMaskSoftmax"),
    ]
    originals = [(owner, name, getattr(owner, name)) for owner, name in targets if owner is not None]
    try:
        yield
    finally:
        for owner, name, original in originals:
            setattr(owner, name, original)
        for name in megatron.__all__:
            sys.modules.pop(name, None)
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Watcher)]
