"""Masked softmax: the public function."""

from numbers import Integral
from typing import Literal

from torch import Tensor

from sidelong import _kernels
from sidelong._arguments import are_dense, autocast_addend, check_number, check_tensors
from sidelong._sharding import Part, Split, is_sharded
from sidelong._softmax_autograd import Options, apply_softmax

Window = tuple[int | None, int | None]
Align = Literal["bottom_right", "top_left"]


def softmax(
    x: Tensor,
    *,
    scale: float = 1.0,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    align: Align = "bottom_right",
    out: Tensor | None = None,
) -> Tensor:
    """A softmax over the last axis, after the scale, the soft cap and the masks, in that order.

    Hidden positions get exactly 0, in the output and in the gradient, whatever `x` holds there.

    Args:
        x: `[..., queries, keys]`, in float16, bfloat16 or float32.
        scale: Any finite number.
        causal: Each query sees the keys up to the diagonal.
        window: How many keys are visible `(left, right)` of the diagonal; None or -1 leaves a side unlimited.
        mask: Broadcasts to `x`. Boolean (True attends), or added, in `x`'s type or float32.
        softcap: Logits become `softcap * tanh(logit / softcap)`.
        sinks: `[heads]`, for `x` of `[..., heads, queries, keys]`: one more logit, in the denominator only.
        align: Which corner the diagonal runs through. A KV cache needs the bottom right.
        out: Where to write the result. It may be `x`, except under `softcap` when `x` needs a gradient.
    """
    if not are_dense((x,), (mask, sinks, out)):
        check_tensors("softmax", {"x": x}, {"mask": mask, "sinks": sinks, "out": out})
    options = make_options(scale, causal, window, softcap, align)
    if type(x) is not Tensor and is_sharded(x):
        return _softmax_by_shards(x, mask, sinks, options, out)
    return apply_softmax(x, mask, sinks, False, options, out)


def _softmax_by_shards(
    x: Tensor, mask: Tensor | None, sinks: Tensor | None, options: Options, out: Tensor | None
) -> Tensor:
    has_diagonal = options.causal or options.left is not None or options.right is not None
    parts = [Part("x", x), Part("mask", mask, broadcasts=True), Part("sinks", sinks, broadcasts=True, lacks=2)]
    split = Split("softmax", parts, whole=["queries", "keys"] if has_diagonal else ["keys"])
    x, mask, sinks = split.local_tensors()
    return split.fill(out, split.join(apply_softmax(x, mask, sinks, False, options)))


def _describe_call(
    x: Tensor,
    *,
    scale: float = 1.0,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    align: Align = "bottom_right",
    out: Tensor | None = None,
) -> _kernels.LibraryCall:
    check_tensors("softmax", {"x": x}, {"mask": mask, "sinks": sinks, "out": out})
    options = make_options(scale, causal, window, softcap, align)
    return _kernels.LibraryCall("softmax", (x, autocast_addend(mask, x), sinks, False, *options))


_kernels.describers[softmax] = _describe_call


def make_options(
    scale: float, causal: bool, window: Window | None = None, softcap: float | None = None, align: str = "bottom_right"
) -> Options:
    if type(scale) is not float:
        check_number("softmax", "scale", scale)
    if softcap is not None:
        check_number("softmax", "softcap", softcap)
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"softmax: align must be 'bottom_right' or 'top_left', got {align!r}")
    left = right = None
    if window is not None:
        is_pair = isinstance(window, (tuple, list)) and len(window) == 2
        if not is_pair or not all(side is None or isinstance(side, (int, Integral)) for side in window):
            raise TypeError(f"softmax: window must be a pair (left, right) of integers or None, got {window!r}")
        left, right = (None if side == -1 else side for side in window)
    return Options(scale, softcap, bool(causal), left, right, align == "top_left", _kernels.forced)
