"""Loads the compiled library, whose operators are private to this package."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

_spec = find_spec("sidelong._native")
if _spec is None:
    raise ImportError("sidelong's compiled library is missing: install the package with `pip install .`")
torch.ops.load_library(_spec.origin)

ops = torch.ops.sidelong


def call(operator: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an operator. A bad argument is a ValueError, which some PyTorch versions turn into a RuntimeError."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        refusal = ops._last_refusal()  # of this thread
        if refusal and refusal in str(error):
            raise ValueError(refusal) from None
        raise
