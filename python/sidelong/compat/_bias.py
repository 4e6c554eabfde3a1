"""Other libraries take a pair bias of any type."""

from torch import Tensor

from sidelong._arguments import autocast_type
from sidelong._expanded_bias import unexpand


def as_pair_bias(bias: Tensor, q: Tensor) -> Tensor:
    """In a type that `pair_attention` takes with this `q`."""
    if bias.dtype == (autocast_type(q) or q.dtype):
        return bias
    return unexpand(bias, q).float()  # a cast would fill in the expanded rows
