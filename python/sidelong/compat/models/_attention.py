"""What the models have in common, since all descend from OpenFold."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold

from sidelong._pair_attention import pair_attention
from sidelong.compat._bias import as_pair_bias
from sidelong.compat.models._calls import count
from sidelong.compat.models._sites import Function

# A mask below this rounds the logits away in the models' float32, so that a row of padding gets the mean of v.
_ROUNDS_AWAY = -1e8


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor | None],
    gate: Tensor | None = None,
    scale: float | None = None,
    in_float32: bool = False,
) -> Tensor:
    """Attention on `[..., heads, length, dim]`, with any biases that broadcast to the scores."""
    if in_float32:
        with torch.autocast(q.device.type, enabled=False):
            gate = None if gate is None else gate.float()
            return attend(q.float(), k.float(), v.float(), biases, gate, scale).to(v.dtype)

    # Each view costs the host as much as a launch, and as much again in the backward pass. So none is made in vain.
    rank = max(q.dim(), 4)

    def widen(x: Tensor) -> Tensor:
        return x if x.dim() == rank else x[(None,) * (rank - x.dim())]

    terms = [widen(x) for x in biases if x is not None]
    masks, pairs = ([x for x in terms if (x.shape[-3:-1] == (1, 1)) == per_key] for per_key in (True, False))
    mask = threshold(reduce(torch.add, masks).float(), _ROUNDS_AWAY, -torch.inf) if masks else None
    bias = reduce(torch.add, pairs) if pairs else None
    rows = _axis_of_rows(widen(q), bias)

    def arrange(x: Tensor | None) -> Any:
        if x is None:
            return None
        x = widen(x)
        return x if rows == -4 else x.unsqueeze(-4) if rows is None else x.movedim(rows, -4)

    bias = None if bias is None else as_pair_bias(arrange(bias), q)
    if bias is not None and 0 not in bias.stride() and bias.stride(-1) != 1:
        bias = bias.contiguous()  # the kernel would copy it too, but this copy is made once in a diffusion loop
    count("pair_attention")
    inputs = arrange(q), arrange(k), arrange(v), bias, arrange(mask)
    out = pair_attention(*inputs, gate=arrange(gate), scale=scale, empty="mean")
    out = out if rows is None or rows == -4 else out.movedim(-4, rows)
    return out if out.dim() == q.dim() else out.reshape(q.shape)


def _axis_of_rows(q: Tensor, bias: Tensor | None) -> int | None:
    """The longest leading axis that shares the pair bias, or None if an axis must be added."""
    rows = None
    for axis in range(-4, -q.dim() - 1, -1):
        if (bias is None or bias.shape[axis] == 1) and (rows is None or q.shape[axis] > q.shape[rows]):
            rows = axis
    return rows


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).flatten(-2)


def attend_side_by_side(projected: Tensor, heads: int, biases: Sequence[Tensor | None]) -> Tensor:
    """`projected` has `q`, `k`, `v` and the gate along its last axis."""
    q, k, v, gate = (split_heads(x, heads) for x in projected.chunk(4, -1))
    return join_heads(attend(q, k, v, biases, gate))


def gated_attention(
    layer: Any, q_x: Tensor, kv_x: Tensor, biases: Sequence[Tensor | None] | None, in_float32: bool = False
) -> Tensor:
    """The forward pass of OpenFold's attention layer, with the scale and the gate left to the kernel."""
    q, k, v = (
        split_heads(x, layer.no_heads) for x in (layer.linear_q(q_x), layer.linear_k(kv_x), layer.linear_v(kv_x))
    )
    gate = None if layer.linear_g is None else split_heads(layer.linear_g(q_x), layer.no_heads)
    return layer.linear_o(join_heads(attend(q, k, v, biases or (), gate, in_float32=in_float32)))


def ignoring_kernel_choice(
    self: Any, q_x: Tensor, kv_x: Tensor, biases: Sequence[Tensor] | None = None, *_: Any, **__: Any
) -> Tensor:
    """For a layer whose other arguments only choose among its own kernels."""
    return gated_attention(self, q_x, kv_x, biases)


def chunk_each_sample(chunk_layer: Function) -> Function:
    """Given a batch, the models' chunking copies the pair bias for every row, which is as large as the scores."""

    def chunk(
        layer: Function, inputs: dict[str, Any], chunk_size: int, no_batch_dims: int, _out: Tensor | None = None
    ) -> Tensor:
        batch = inputs["q_x"].shape[: no_batch_dims - 1]
        if batch.numel() <= 1:
            return chunk_layer(layer, inputs, chunk_size, no_batch_dims, _out=_out)

        def pick(x: Any, index: tuple[int, ...]) -> Any:
            if isinstance(x, list):
                return [pick(each, index) for each in x]
            return None if x is None else x.expand(*batch, *x.shape[len(batch) :])[index]

        parts = [
            chunk_layer(layer, {name: pick(x, i) for name, x in inputs.items()}, chunk_size, 1, _out=pick(_out, i))
            for i in itertools.product(*map(range, batch))
        ]
        return torch.stack(parts).unflatten(0, batch) if _out is None else _out

    return chunk
