"""The shapes that models give pair attention, and random inputs of each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sidelong._cli.bench.floor import Cost

HIDDEN_KEYS = 0.1  # the share that the key mask hides, at random


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    rows: int
    heads: int
    queries: int
    keys: int
    dim: int
    biased: bool = True

    def costs(self, dtype: torch.dtype) -> tuple[Cost, Cost]:
        """Forward and backward."""
        heads = self.batch * self.rows * self.heads
        scores = heads * self.queries * self.keys
        elements = 2 * heads * (self.queries + self.keys) * self.dim + self.biased * scores // self.rows
        size = elements * dtype.itemsize
        return Cost(scores, 4 * self.dim * scores, size), Cost(scores, 10 * self.dim * scores, 2 * size)


# For each layer: batch, rows (None: the length), heads, dim and its usual length.
LAYERS: dict[str, tuple[int, int | None, int, int, int]] = {
    "triangle": (1, None, 4, 32, 768),
    "msa-row": (1, 128, 8, 32, 384),
    "extra-msa": (1, 1024, 8, 8, 384),
    "template": (1, None, 4, 16, 384),
    "single": (1, 1, 16, 24, 768),
    "diffusion": (1, 48, 16, 48, 768),
    "atom": (4096, 1, 4, 32, 128),
    "msa-column": (1, 384, 8, 32, 512),
    "t5": (1, 32, 8, 64, 512),
}

DEFAULTS: dict[str, list[tuple[str, int | None]]] = {
    "cuda": [("triangle", 256), ("triangle", 301), ("triangle", 384), *((layer, None) for layer in LAYERS)],
    "cpu": [
        *((layer, 256) for layer in ("triangle", "msa-row", "template", "diffusion", "t5")),
        *(("extra-msa", 64), ("single", 384), ("atom", 128), ("msa-column", 128)),
    ],
}


def make_shape(layer: str, length: int | None) -> Shape:
    batch, rows, heads, dim, usual_length = LAYERS[layer]
    length = length or usual_length
    queries = 32 if layer == "atom" else length
    return Shape(f"{layer}-{length}", batch, rows or length, heads, queries, length, dim, layer != "msa-column")


@dataclass(frozen=True)
class Case:
    """Contiguous tensors, with sidelong's axes."""

    q: Tensor
    k: Tensor
    v: Tensor
    pair_bias: Tensor | None
    key_mask: Tensor
    grad_out: Tensor


def make_case(shape: Shape, dtype: torch.dtype, device: torch.device) -> Case:
    generator = torch.Generator(device).manual_seed(0)

    def normal(rows: int, tokens: int, width: int) -> Tensor:
        size = (shape.batch, rows, shape.heads, tokens, width)
        return torch.randn(size, dtype=dtype, device=device, generator=generator)

    lengths = (shape.queries, shape.keys, shape.keys, shape.queries)
    q, k, v, grad_out = (normal(shape.rows, tokens, shape.dim) for tokens in lengths)
    mask = torch.rand(shape.batch, shape.rows, 1, 1, shape.keys, device=device, generator=generator) >= HIDDEN_KEYS
    mask[..., 0] = True  # peers disagree about a row with no keys
    return Case(q, k, v, normal(1, shape.queries, shape.keys) if shape.biased else None, mask, grad_out)
