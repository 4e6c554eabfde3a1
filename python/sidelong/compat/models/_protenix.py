"""Protenix. One function serves its single, diffusion and atom attention."""

from functools import partial

from torch import Tensor

from sidelong.compat.models._attention import attend, chunk_each_sample, ignoring_kernel_choice, spare_cuequivariance
from sidelong.compat.models._sites import Model, Site


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Tensor | None = None,
    use_efficient_implementation: bool = True,
    inplace_safe: bool = False,
) -> Tensor:
    """`q` is already scaled. Protenix's efficient form follows autocast, and its other form stays in float32."""
    return attend(q, k, v, [attn_bias], scale=1.0, in_float32=not use_efficient_implementation)


_TRIANGLE = "protenix.model.triangular"
_MODULES = "protenix.model.modules"
_multiplication = partial(
    spare_cuequivariance, argument="triangle_multiplicative", asked="cuequivariance", plain="torch"
)

MODEL = Model(
    "protenix",
    "1.1.0 and 2.0.0",
    [
        Site(f"{_TRIANGLE}.layers:Attention.forward", "6af8e905", new=ignoring_kernel_choice),
        Site(f"{_TRIANGLE}.layers:Attention._prep_qkv", "2e1da314"),
        Site(f"{_TRIANGLE}.layers:Attention._wrap_up", "aaa3371e"),
        Site(f"{_TRIANGLE}.layers:_attention", "cd3b6e3b"),
        Site(f"{_TRIANGLE}.triangular:TriangleAttention.forward", "5e23d075"),
        Site(f"{_TRIANGLE}.triangular:TriangleAttention._chunk", "e954af3c"),
        Site(f"{_TRIANGLE}.triangular:chunk_layer", "4d10d673", wrap=chunk_each_sample),
        Site(f"{_TRIANGLE}.triangular:TriangleMultiplicativeUpdate.forward", "3feea461", wrap=_multiplication),
        Site(f"{_MODULES}.primitives:_attention", "a530f2fc", new=_attention),
        Site(f"{_MODULES}.primitives:_local_attention", "250c7bee"),
        Site(f"{_MODULES}.primitives:Attention.forward", "53cc42cd"),
    ],
)
