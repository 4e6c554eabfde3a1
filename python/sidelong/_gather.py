"""Gathering rows for edges, where a model needs the rows themselves."""

from torch import Tensor
from torch.nn.functional import pad


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]` of a matrix, with a row of zeros for -1, and a gradient that is the same from run to run."""
    padded, shifted = pad(x, (0, 0, 1, 0)), index + 1
    # The gradient of indexing sorts on a GPU and adds atomically on a CPU. With index_select it is the other way round.
    return padded[shifted] if x.is_cuda else padded.index_select(0, shifted.flatten()).unflatten(0, index.shape)
