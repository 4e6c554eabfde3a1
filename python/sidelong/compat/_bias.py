"""Other libraries take a pair bias of any type."""

from torch import Tensor

from sidelong._arguments import autocast_type


def as_pair_bias(bias: Tensor, q: Tensor) -> Tensor:
    """In a type that `pair_attention` takes with this `q`."""
    return bias if bias.dtype == (autocast_type(q) or q.dtype) else bias.float()
