"""DeepSpeed's Evoformer attention. Tensors are `[*batch, rows, length, heads, dim]`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sidelong import _kernels
from sidelong._arguments import check_tensors
from sidelong._pair_attention import attend
from sidelong._pair_attention_autograd import (
    BackwardInputs,
    BackwardOutputs,
    Form,
    Inputs,
    Options,
    Outputs,
    backward,
    forward,
)


def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """Replaces the function of this name in `deepspeed.ops.deepspeed4science`.

    `biases` holds up to two tensors, either of which may be None: the key mask, `[B, rows, 1, 1, length]`,
    then the pair bias, `[B, 1, heads, length, length]`.
    """
    name = "DS4Sci_EvoformerAttention"
    if not isinstance(biases, Sequence):
        raise TypeError(f"{name}: biases must be a list, got {type(biases).__name__}")
    if len(biases) > 2:
        raise ValueError(f"{name}: biases must hold at most a key mask and a pair bias, got {len(biases)} items")
    key_mask, pair_bias = (*biases, None, None)[:2]
    q, k, v = _heads_first(name, Q=Q, K=K, V=V)
    out = attend(
        q, k, v, pair_bias, key_mask, gate=None, scale=None, empty="zero", form=Form(queries_outside_heads=True)
    )
    return out.transpose(-2, -3)


def attention(q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor, o: Tensor, lse: Tensor) -> None:
    """Replaces the extension's forward call. It fills `o`, and `lse` unless that is empty.

    An absent bias is an empty tensor. `lse` is float32 `[B * rows, heads, length rounded up to 32]`, and is
    only for `attention_bwd` to read.
    """
    check_tensors("attention", {"bias1": bias1, "bias2": bias2, "lse": lse}, {})
    q, k, v, out = _heads_first("attention", q=q, k=k, v=v, o=o)
    stats = None if lse.numel() == 0 else _as_stats("attention", lse, q)
    forward.into(Outputs(out, None, stats), _inputs(q, k, v, bias1, bias2), _options(), Form(short_stats=True))


def attention_bwd(
    go: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    delta: Tensor,
    bias1: Tensor,
    bias2: Tensor,
    gq: Tensor,
    gk: Tensor,
    gv: Tensor,
    gb1: Tensor,
    gb2: Tensor,
) -> None:
    """Replaces the extension's backward call. It fills `gq`, `gk` and `gv`, and `gb1` and `gb2` unless empty.

    `delta` is DeepSpeed's scratch memory, and is left alone.
    """
    name = "attention_bwd"
    check_tensors(name, {"lse": lse, "bias1": bias1, "bias2": bias2, "gb1": gb1, "gb2": gb2}, {})
    q, k, v, out, grad_out, gq, gk, gv = _heads_first(name, q=q, k=k, v=v, o=o, go=go, gq=gq, gk=gk, gv=gv)
    tensors = BackwardInputs(*_inputs(q, k, v, bias1, bias2), out, _as_stats(name, lse, q), grad_out, grad_lse=None)
    grads = BackwardOutputs(gq, gk, gv, pair_bias=_present(gb2), key_mask=_present(gb1), gate=None)
    wanted = [name for name, grad in grads._asdict().items() if grad is not None]
    backward.into(grads, tensors, _options(), wanted, True)


def _present(tensor: Tensor) -> Tensor | None:
    return None if tensor.numel() == 0 else tensor


def _inputs(q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor) -> Inputs:
    return Inputs(q, k, v, pair_bias=_present(bias2), key_mask=_present(bias1), gate=None)


def _options() -> Options:
    return Options(scale=None, empty_is_mean=False, kernel=_kernels.forced)


def _heads_first(call: str, **tensors: Tensor) -> list[Tensor]:
    check_tensors(call, {**tensors}, {})
    for name, tensor in tensors.items():
        if tensor.dim() < 4:
            raise ValueError(f"{call}: {name} must have shape [B, rows, length, heads, dim], got {list(tensor.shape)}")
    return [tensor.transpose(-2, -3) for tensor in tensors.values()]


def _as_stats(call: str, lse: Tensor, q: Tensor) -> Tensor:
    *rows, heads, length, _ = q.shape
    expected = [q.shape[:-3].numel(), heads, -(-length // 32) * 32]
    if list(lse.shape) != expected or lse.dtype != torch.float32:
        raise ValueError(
            f"{call}: lse must be float32 [B * rows, heads, length rounded up to 32] = {expected}, "
            f"got {lse.dtype} {list(lse.shape)}"
        )
    return lse.unflatten(0, rows)[..., :length, None]
