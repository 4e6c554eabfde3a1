"""Each contender's way to run pair attention. Whatever is done to suit it a layout is not timed."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import sidelong
from sidelong import reference
from sidelong._cli import eager
from sidelong._cli.bench.contest import compile_afresh
from sidelong._cli.bench.pair_shapes import Case

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Contender:
    attend: Attend  # of q, k, v and the pair bias
    swap: Callable[[Tensor], Tensor] = _unchanged  # turns sidelong's axes into its own, and back


def _with_mask(function: Callable[..., Tensor], mask: Tensor) -> Contender:
    return Contender(lambda q, k, v, bias: function(q, k, v, bias, mask))


def _flex(case: Case) -> Contender:
    batch, rows = case.q.shape[:2]
    mask = case.key_mask.flatten(0, 3)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        def modify(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if planes is not None:
                score = score + (planes[head, query, key] if batch == 1 else planes[row // rows, head, query, key])
            return torch.where(mask[row, key], score, -torch.inf)

        planes = None if bias is None else bias[0, 0] if batch == 1 else bias[:, 0]
        out = flex_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), modify)
        assert isinstance(out, Tensor)
        return out.view(q.shape)

    compiled = compile_afresh(attend)

    def checked(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        if q.is_cpu and q.requires_grad:
            raise NotImplementedError("it has no backward pass on a CPU")
        return compiled(q, k, v, bias)

    return Contender(checked)


def _sdpa(case: Case) -> Contender:
    mask = eager.additive(case.key_mask, case.q.dtype)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        added = mask if bias is None else bias + mask
        out = scaled_dot_product_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), added.flatten(0, 1))
        return out.view(q.shape)

    return Contender(attend)


def _need_bias(case: Case) -> None:
    if case.pair_bias is None:
        raise NotImplementedError("it needs a pair bias")


def _cuequivariance(case: Case) -> Contender:
    function = import_module("cuequivariance_torch").triangle_attention
    _need_bias(case)
    return _with_mask(function, case.key_mask)


def _trifast(case: Case) -> Contender:
    function = import_module("trifast").triangle_attention
    _need_bias(case)
    if not case.q.shape[1] == case.q.shape[3] == case.k.shape[3]:
        raise NotImplementedError("it needs as many rows as queries and keys")
    hidden = ~case.key_mask[:, :, 0, 0]
    return Contender(lambda q, k, v, bias: function(q, k, v, bias.squeeze(1), hidden), lambda x: x.transpose(1, 2))  # type: ignore[union-attr]


def _deepspeed(case: Case) -> Contender:
    function = import_module("deepspeed.ops.deepspeed4science").DS4Sci_EvoformerAttention
    mask = eager.additive(case.key_mask, case.q.dtype)
    return Contender(lambda q, k, v, bias: function(q, k, v, [mask, bias]), lambda x: x.transpose(2, 3))


CONTENDERS: dict[str, Callable[[Case], Contender]] = {
    "sidelong": lambda case: _with_mask(sidelong.pair_attention, case.key_mask),
    "flex": _flex,
    "sdpa": _sdpa,
    "compile": lambda case: _with_mask(compile_afresh(reference.pair_attention), case.key_mask),
    "eager": lambda case: _with_mask(eager.pair_attention, case.key_mask),
    "cuequivariance": _cuequivariance,
    "trifast": _trifast,
    "deepspeed": _deepspeed,
}
