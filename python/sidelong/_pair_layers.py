"""The pair layers: the public functions, and the shapes that they accept."""

from collections.abc import Callable
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor

from sidelong import _kernels
from sidelong._affine import Affine, Norm, split_affine
from sidelong._arguments import (
    are_dense,
    autocast_type,
    check_broadcast,
    check_number,
    check_tensors,
    needs_grad,
    refuse_tensor,
)
from sidelong._pair_attention import Empty
from sidelong._pair_layers_autograd import AFFINES, Inputs, Options, Outputs, forward, library_arguments
from sidelong._sharding import is_sharded

Direction = Literal["outgoing", "incoming"]
Node = Literal["starting", "ending"]

_CHOICES = {"direction": ("outgoing", "incoming"), "node": ("starting", "ending"), "empty": ("zero", "mean")}


def triangle_multiplication(
    z: Tensor,
    mask: Tensor | None = None,
    *,
    direction: Direction,
    norm_in: Norm,
    a: Affine,
    a_gate: Affine,
    b: Affine,
    b_gate: Affine,
    norm_out: Norm,
    output: Affine,
    output_gate: Affine,
    eps: float = 1e-5,
    rms: bool = False,
    dropout_scale: Tensor | None = None,
    residual: bool = False,
    inplace: bool = False,
    length: int | None = None,
) -> Tensor:
    """AlphaFold's triangle multiplicative update. Each norm or linear map is a weight, or `(weight, bias)`.

    Args:
        z: `[*batch, n, n, width]`, in float16, bfloat16 or float32, with any strides.
        mask: `[*batch, n, n]`, where an axis may be 1. It multiplies `a` and `b`.
        direction: Outgoing sums `a[i, k] * b[j, k]` over `k`, and incoming `a[k, i] * b[k, j]`.
        norm_in: `[width]`.
        a: `[hidden, width]`, as are `a_gate`, `b` and `b_gate`.
        norm_out: `[hidden]`.
        output: `[width, hidden]`.
        output_gate: `[width, width]`.
        eps: Of the norms.
        rms: The norms are RMSNorm; by default LayerNorm.
        dropout_scale: Broadcasts to `z`, and multiplies the update.
        residual: Return `z` plus the update, in `z`'s type. By default the update alone, in autocast's type.
        inplace: Add the update into `z`, and return that. No gradient may be wanted.
        length: The tokens from this one on are padding. The layer runs as if `z` ended there, and their pairs get no
            update.
    """
    affines = (norm_in, a, a_gate, b, b_gate, norm_out, output, output_gate)
    options = {
        "mask": mask,
        "eps": eps,
        "rms": rms,
        "dropout_scale": dropout_scale,
        "residual": residual,
        "inplace": inplace,
        "length": length,
        "direction": direction,
    }
    return _run("triangle_multiplication", z, affines, options)


def triangle_attention(
    z: Tensor,
    mask: Tensor | None = None,
    *,
    node: Node,
    norm: Norm,
    query: Affine,
    key: Affine,
    value: Affine,
    gate: Affine,
    pair_bias: Affine,
    output: Affine,
    transpose_bias: bool = True,
    empty: Empty = "zero",
    eps: float = 1e-5,
    rms: bool = False,
    dropout_scale: Tensor | None = None,
    residual: bool = False,
    inplace: bool = False,
    length: int | None = None,
) -> Tensor:
    """AlphaFold's triangle attention, with its norm and projections. `triangle_multiplication` has the other arguments.

    Args:
        mask: `[*batch, n, n]`. A pair where it is zero is hidden as a key.
        node: Around the starting node a pair attends along its row, and around the ending node along its column.
        norm: `[width]`.
        query: `[heads * dim, width]`, as are `key`, `value` and `gate`.
        pair_bias: `[heads, width]`.
        output: `[width, heads * dim]`.
        transpose_bias: Whether the ending node transposes the bias with `z`. OpenFold3's does not.
        empty: What a query gets when all its keys are hidden: zeros, or the mean of the values.
    """
    affines = (norm, query, key, value, gate, pair_bias, output)
    options = {
        "mask": mask,
        "eps": eps,
        "rms": rms,
        "dropout_scale": dropout_scale,
        "residual": residual,
        "inplace": inplace,
        "length": length,
        "node": node,
        "transpose_bias": transpose_bias,
        "empty": empty,
    }
    return _run("triangle_attention", z, affines, options)


def transition(
    z: Tensor,
    mask: Tensor | None = None,
    *,
    norm: Norm,
    hidden: Affine,
    gate: Affine | None,
    output: Affine,
    eps: float = 1e-5,
    rms: bool = False,
    dropout_scale: Tensor | None = None,
    residual: bool = False,
    inplace: bool = False,
    length: int | None = None,
) -> Tensor:
    """A norm and a feed-forward layer. `triangle_multiplication` has the other arguments.

    Args:
        z: `[..., width]`, so it serves a single or an MSA representation too.
        mask: `[...]`. It multiplies the update.
        norm: `[width]`.
        hidden: `[hidden, width]`.
        gate: `[hidden, width]`, for `silu(gate(x)) * hidden(x)`; or None, for `relu(hidden(x))`.
        output: `[width, hidden]`.
    """
    affines = (norm, hidden, gate, output)
    options = {
        "mask": mask,
        "eps": eps,
        "rms": rms,
        "dropout_scale": dropout_scale,
        "residual": residual,
        "inplace": inplace,
        "length": length,
    }
    return _run("transition", z, affines, options)


def pair_bias(z: Tensor, *, norm: Norm, projection: Affine, eps: float = 1e-5, rms: bool = False) -> Tensor:
    """The bias that single and diffusion attention take from the pairs: `[*batch, heads, rows, columns]`.

    Args:
        z: `[*batch, rows, columns, width]`.
        norm: `[width]`.
        projection: `[heads, width]`.
    """
    return _run("pair_bias", z, (norm, projection), {"eps": eps, "rms": rms})


def _run(layer: str, z: Tensor, affines: tuple[Any, ...], others: dict[str, Any]) -> Tensor:
    """The callers name their arguments, since PyTorch 2.11 cannot compile `locals()`."""
    arguments = {"z": z, **dict(zip(AFFINES[layer], affines, strict=True)), **others}
    if type(z) is not Tensor and is_sharded(z):
        from sidelong._pair_layers_sharded import run  # here, since it loads much of torch.distributed

        return run(layer, arguments)
    tensors, options = _prepare(layer, arguments)
    saves = needs_grad(*tensors)
    if not arguments.get("inplace"):
        (out,) = forward(tensors, options, saves)
        return out if z.dim() == 4 else out.view(*z.shape[:-3], *out.shape[max(1, 4 - z.dim()) :])
    if saves:
        raise ValueError(
            f"{layer}: inplace must be False while a gradient is wanted, got True; call it under torch.no_grad()"
        )
    if z.numel() != 0 and any(step == 0 and size > 1 for step, size in zip(z.stride(), z.shape, strict=True)):
        raise ValueError(f"{layer}: z must not be expanded, as it is written, got strides {list(z.stride())}")
    forward.into(Outputs(tensors.z, None), tensors, options, False)
    if z.dim() > 4:
        # Batch axes that cannot merge were copied. Otherwise this copies z onto itself, which PyTorch skips if the
        # strides are the same. Those of an axis of 1 need not be, so such axes are left out.
        z.squeeze().copy_(tensors.z.view_as(z).squeeze())
    return z


def _prepare(layer: str, arguments: dict[str, Any]) -> tuple[Inputs, Options]:
    z, mask, dropout_scale = arguments["z"], arguments.get("mask"), arguments.get("dropout_scale")
    parameters = [each for name in AFFINES[layer] for each in split_affine(arguments[name])]
    if not are_dense((z,), (mask, dropout_scale, *parameters)):
        _refuse_tensors(layer, arguments)
    check_number(layer, "eps", arguments["eps"])
    for name, choices in _CHOICES.items():
        if name in arguments and arguments[name] not in choices:
            raise ValueError(f"{layer}: {name} must be {choices[0]!r} or {choices[1]!r}, got {arguments[name]!r}")
    if z.dim() < (1 if layer == "transition" else 3):
        axes = "..., width" if layer == "transition" else "*batch, rows, columns, width"
        raise ValueError(f"{layer}: z must have shape [{axes}], got {list(z.shape)}")

    if mask is not None:
        if mask.dim() != z.dim() - 1:  # a mask of tokens would broadcast, and hide the wrong pairs
            raise ValueError(
                f"{layer}: mask must have z's axes but the last, {list(z.shape[:-1])}, got {list(mask.shape)}"
            )
        if layer == "triangle_attention":
            mask = mask.bool()
        elif mask.dtype not in (torch.bool, torch.float32, torch.bfloat16, torch.float16):
            mask = mask.float()
    if (length := arguments.get("length")) is not None:
        _check_length(layer, length, z, mask, dropout_scale)
    if z.dim() > 4:
        mask = _merge_batch(layer, "mask", mask, z.shape[:-1], 2)
        dropout_scale = _merge_batch(layer, "dropout_scale", dropout_scale, z.shape, 3)
        z = z.flatten(0, -4)
    elif z.dim() < 4:
        z = z[(None,) * (4 - z.dim())]

    options = Options(
        layer,
        transposed=arguments.get("direction") == "incoming" or arguments.get("node") == "ending",
        transpose_bias=bool(arguments.get("transpose_bias")),
        empty_is_mean=arguments.get("empty") == "mean",
        residual=bool(arguments.get("residual") or arguments.get("inplace")),
        eps=arguments["eps"],
        rms=bool(arguments["rms"]),
        product_type=autocast_type(z) or z.dtype,
        kernel=_kernels.forced,
        length=length,
    )
    return Inputs(z, mask, dropout_scale, *parameters), options


def _refuse_tensors(layer: str, arguments: dict[str, Any]) -> None:
    check_tensors(layer, {"z": arguments["z"]}, {name: arguments.get(name) for name in ("mask", "dropout_scale")})
    for name in AFFINES[layer]:
        weight, bias = split_affine(arguments[name])
        if not are_dense((), (weight,)):
            refuse_tensor(layer, name, weight, "a weight, or (weight, bias)")
        check_tensors(layer, {}, {f"{name}'s bias": bias})


def _check_length(layer: str, length: object, z: Tensor, mask: Tensor | None, dropout_scale: Tensor | None) -> None:
    """The library sees only the real pairs, so the whole shapes are checked here."""
    if isinstance(length, bool) or not isinstance(length, (int, torch.SymInt)):
        raise TypeError(f"{layer}: length must be a whole number or None, got {type(length).__name__}")
    if z.dim() < 3 or z.shape[-3] != z.shape[-2]:
        raise ValueError(f"{layer}: z must have shape [*batch, n, n, width] for a length, got {list(z.shape)}")
    if not 0 <= length <= z.shape[-2]:
        raise ValueError(f"{layer}: length must be from 0 to z's {z.shape[-2]} tokens, got {length}")
    for name, factor, shape in (("mask", mask, z.shape[:-1]), ("dropout_scale", dropout_scale, z.shape)):
        if factor is not None:
            check_broadcast(layer, name, factor.shape, shape)


def _merge_batch(layer: str, name: str, factor: Tensor | None, shape: torch.Size, kept: int) -> Tensor | None:
    """For a factor that broadcasts to `shape`, whose last `kept` axes are not the batch's."""
    if factor is None:
        return None
    check_broadcast(layer, name, factor.shape, shape)
    own = (1,) * kept + tuple(factor.shape)
    return factor.expand(*shape[:-kept], *own[-kept:]).flatten(0, -kept - 1)


def _describer(function: Callable[..., Tensor]) -> Callable[..., _kernels.LibraryCall]:
    def describe(*args: Any, **kwargs: Any) -> _kernels.LibraryCall:
        bound = signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        tensors, options = _prepare(function.__name__, bound.arguments)
        inplace = bool(bound.arguments.get("inplace"))
        return _kernels.LibraryCall("pair_layer", library_arguments(tensors, options, inplace))

    return describe


for _function in (triangle_multiplication, triangle_attention, transition, pair_bias):
    _kernels.describers[_function] = _describer(_function)
