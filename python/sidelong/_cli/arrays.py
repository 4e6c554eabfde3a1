"""Reads a user's point cloud or graph from a .npy file, for `sidelong bench` and the examples.

Errors are argparse's, so that these functions can be the `type` of an argument.
"""

import os
import sys
from argparse import ArgumentTypeError

import numpy
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[numpy.number]

MOST_NODES = 2**31 - 1  # Edges holds 32-bit indices
USUAL_COLUMNS = 16  # a position, a colour, a normal and a few labels


def load(path: str) -> Array:
    expected = "a .npy file of numbers, as numpy.save writes"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            if not file.peek().startswith(npy.MAGIC_PREFIX):
                raise ValueError("it is in another format")
            array: Array = npy.read_array(file)
    except (OSError, ValueError) as error:
        raise ArgumentTypeError(f"must be {expected}, got {path!r}: {error}") from None
    if array.dtype.kind not in "iuf":
        raise ArgumentTypeError(f"must be {expected}, got {_describe(array, path)}")
    return array


def positions(array: Array, path: str) -> Tensor:
    """Float64 `[points, 3]`. Leaves out further columns, and the NaN points that a scanner writes for no return."""
    if array.ndim != 2 or len(array) == 0 or array.shape[1] < 3:
        raise ArgumentTypeError(f"must hold positions [points, 3 or more], got {_describe(array, path)}")
    points, columns = array.shape
    if points == 3 < columns or columns > max(points, USUAL_COLUMNS):
        raise ArgumentTypeError(f"must have a row for each point, got {_describe(array, path)}; is it transposed?")
    finite = numpy.isfinite(array[:, :3]).all(1)
    if not finite.any():
        raise ArgumentTypeError(f"must hold a finite position, got only NaN or infinite ones in {path!r}")
    if not finite.all():
        print(f"{path}: left out {(~finite).sum():,} of {points:,} points that are NaN or infinite", file=sys.stderr)
    return torch.from_numpy(array[finite, :3].astype(numpy.float64, order="C"))


def edge_index(array: Array, path: str) -> Tensor:
    """Int64 `[2, edges]`, sources first as in PyG. The file may also have a row for each edge, unless there are two."""
    if array.ndim != 2 or array.size == 0 or 2 not in array.shape:
        raise ArgumentTypeError(f"must hold indices [2, edges] or [edges, 2], got {_describe(array, path)}")
    if array.dtype.kind == "f":
        raise ArgumentTypeError(f"must hold a graph's indices as integers, got {_describe(array, path)}")
    for index in (int(array.min()), int(array.max())):
        if not 0 <= index < MOST_NODES:
            raise ArgumentTypeError(f"must hold indices from 0 to {MOST_NODES - 1:,}, got {index:,} in {path!r}")
    return torch.from_numpy((array if len(array) == 2 else array.T).astype(numpy.int64, order="C"))


def read_positions(path: str) -> Tensor:
    return positions(load(path), path)


def read_edge_index(path: str) -> Tensor:
    return edge_index(load(path), path)


def _describe(array: Array, path: str) -> str:
    return f"{array.dtype} {list(array.shape)} in {path!r}"
