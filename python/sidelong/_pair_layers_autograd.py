"""The two passes that serve all four pair layers, on a `z` of four axes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_same_device, has_vector_rows
from sidelong._library import call, ops
from sidelong._operators import Gradients, Pass, unwrapped
from sidelong._padding import real_pairs, write_padding

# Each layer's norms and linear maps, in the library's order. The i-th has the fields `weight_i` and `bias_i` below.
AFFINES = {
    "triangle_multiplication": ("norm_in", "a", "a_gate", "b", "b_gate", "norm_out", "output", "output_gate"),
    "triangle_attention": ("norm", "query", "key", "value", "gate", "pair_bias", "output"),
    "transition": ("norm", "hidden", "gate", "output"),
    "pair_bias": ("norm", "projection"),
}


class Inputs(NamedTuple):
    z: Tensor
    mask: Tensor | None
    dropout_scale: Tensor | None
    weight_0: Tensor | None = None
    bias_0: Tensor | None = None
    weight_1: Tensor | None = None
    bias_1: Tensor | None = None
    weight_2: Tensor | None = None
    bias_2: Tensor | None = None
    weight_3: Tensor | None = None
    bias_3: Tensor | None = None
    weight_4: Tensor | None = None
    bias_4: Tensor | None = None
    weight_5: Tensor | None = None
    bias_5: Tensor | None = None
    weight_6: Tensor | None = None
    bias_6: Tensor | None = None
    weight_7: Tensor | None = None
    bias_7: Tensor | None = None


class Options(NamedTuple):
    layer: str
    transposed: bool  # the incoming direction, or the ending node
    transpose_bias: bool
    empty_is_mean: bool
    residual: bool
    eps: float
    rms: bool
    product_type: torch.dtype
    kernel: str
    length: int | None  # the last, since the library does not take it


class Outputs(NamedTuple):
    out: Tensor
    saved: Tensor | None


class BackwardInputs(NamedTuple):
    grad_out: Tensor
    saved: Tensor | None
    z: Tensor
    mask: Tensor | None
    dropout_scale: Tensor | None
    weight_0: Tensor | None
    bias_0: Tensor | None
    weight_1: Tensor | None
    bias_1: Tensor | None
    weight_2: Tensor | None
    bias_2: Tensor | None
    weight_3: Tensor | None
    bias_3: Tensor | None
    weight_4: Tensor | None
    bias_4: Tensor | None
    weight_5: Tensor | None
    bias_5: Tensor | None
    weight_6: Tensor | None
    bias_6: Tensor | None
    weight_7: Tensor | None
    bias_7: Tensor | None


class BackwardOutputs(NamedTuple):
    z: Tensor | None
    weight_0: Tensor | None
    bias_0: Tensor | None
    weight_1: Tensor | None
    bias_1: Tensor | None
    weight_2: Tensor | None
    bias_2: Tensor | None
    weight_3: Tensor | None
    bias_3: Tensor | None
    weight_4: Tensor | None
    bias_4: Tensor | None
    weight_5: Tensor | None
    bias_5: Tensor | None
    weight_6: Tensor | None
    bias_6: Tensor | None
    weight_7: Tensor | None
    bias_7: Tensor | None


PARAMETERS = Inputs._fields[Inputs._fields.index("weight_0") :]

_forward_into = unwrapped(ops._pair_layer_into)
_backward_into = unwrapped(ops._pair_layer_backward_into)


def fields_of(layer: str, affine: str) -> tuple[str, str]:
    index = AFFINES[layer].index(affine)
    return f"weight_{index}", f"bias_{index}"


def _rows_of(tensors: Inputs | BackwardInputs, layer: str, affine: str) -> int:
    """0 for a weight that the library will refuse."""
    weight = getattr(tensors, fields_of(layer, affine)[0])
    return weight.shape[0] if weight is not None and weight.dim() == 2 else 0


def hidden_of(tensors: Inputs | BackwardInputs, options: Options) -> int:
    """The rows of the first projection."""
    return _rows_of(tensors, options.layer, AFFINES[options.layer][1])


def real_shape(tensors: Inputs | BackwardInputs, options: Options) -> tuple[int, int, int]:
    """The batch, rows and columns that the library works on."""
    batch, rows, columns, _ = tensors.z.shape
    return (batch, rows, columns) if options.length is None else (batch, options.length, options.length)


def _saved_bytes(tensors: Inputs, options: Options) -> int:
    """The sum that src/ops/pair_layers/saved.cpp lays out, and checks. Sizes may be symbols here."""

    def round_up(count: int, multiple: int) -> int:
        return (count + multiple - 1) // multiple * multiple

    batch, rows, columns = real_shape(tensors, options)
    size, hidden = options.product_type.itemsize, hidden_of(tensors, options)
    if options.layer == "triangle_multiplication":
        pairs = batch * round_up(rows, 8) * round_up(columns, 8)
        bytes_a_pair = [hidden * (2 if options.product_type == torch.bfloat16 else 4)] * 3
    elif options.layer == "triangle_attention":
        pairs, heads = batch * rows * columns, _rows_of(tensors, options.layer, "pair_bias")
        bytes_a_pair = [4 * hidden * size, hidden * size, heads * size, 8 * heads]
    else:
        return 0
    return sum(round_up(pairs * each, 256) for each in bytes_a_pair)


def _with_vector_rows(tensor: Tensor) -> Tensor:
    """A GPU's fused kernels read channels in 16-byte vectors. A copy that allows it costs less than the other path."""
    if not tensor.is_cuda or tensor.dim() == 0 or tensor.shape[-1] % 64 != 0 or has_vector_rows(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def library_arguments(tensors: Inputs, options: Options, inplace: bool = False) -> tuple[Any, ...]:
    z, mask, scale, *parameters = tensors
    if (length := options.length) is not None:
        z = real_pairs(z, length)
        mask = None if mask is None else real_pairs(mask, length, channel_axes=0)
        scale = None if scale is None else real_pairs(scale, length)
    if scale is not None and scale.stride()[-1:] != (0,):
        scale = _with_vector_rows(scale)
    return z if inplace else _with_vector_rows(z), mask, scale, parameters, *options[:-1]


def _allows_tf32(options: Options) -> bool:
    return options.product_type == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _allocate(tensors: Inputs, options: Options, saves: bool, *, for_backward: bool = True) -> Outputs:
    z, shape = tensors.z, list(tensors.z.shape)
    if options.layer == "pair_bias":
        shape = [shape[0], hidden_of(tensors, options), *shape[1:3]]
    out = z.new_empty(shape, dtype=z.dtype if options.residual else options.product_type)
    return Outputs(out, z.new_empty(_saved_bytes(tensors, options), dtype=torch.uint8) if saves else None)


def _launch(outputs: Outputs, tensors: Inputs, options: Options, saves: bool) -> None:
    out, saved = outputs
    inplace, length = out is tensors.z, options.length
    call(
        _forward_into,
        *library_arguments(tensors, options, inplace),
        _allows_tf32(options),
        real_pairs(out, length),
        saved,
    )
    if length is not None and not inplace:
        write_padding(out, tensors.z if options.residual else None, length)


def _check_devices(tensors: Inputs, options: Options, saves: bool) -> None:
    names = [name + suffix for name in AFFINES[options.layer] for suffix in ("", "'s bias")]
    check_same_device(options.layer, dict(zip(("z", "mask", "dropout_scale", *names), tensors, strict=False)))


def _save(ctx: Any, outputs: Outputs, tensors: Inputs, options: Options, saves: bool) -> None:
    ctx.save_for_backward(outputs.saved, *tensors)
    ctx.options = options


def _differentiate(ctx: Any, wanted: list[str], grad_out: Tensor | None) -> Gradients:
    for name in ("mask", "dropout_scale"):
        if name in wanted:
            raise RuntimeError(
                f"{ctx.options.layer} has no gradient for {name}; detach it, or use the form in sidelong.reference"
            )
    if grad_out is None:
        return {}
    grads = backward(BackwardInputs(grad_out, *ctx.saved_tensors), ctx.options, wanted)
    return dict(zip(BackwardOutputs._fields, grads, strict=True))


def _allocate_backward(tensors: BackwardInputs, options: Options, wanted: list[str]) -> BackwardOutputs:
    grads = [torch.empty_like(getattr(tensors, name)) if name in wanted else None for name in PARAMETERS]
    return BackwardOutputs(tensors.z.new_empty(tensors.z.shape) if "z" in wanted else None, *grads)


def _launch_backward(grads: BackwardOutputs, tensors: BackwardInputs, options: Options, wanted: list[str]) -> None:
    grad_out, saved, *rest = tensors
    inputs = Inputs._make(rest)
    is_half = grad_out.is_cuda and options.product_type == torch.float16
    if is_half and torch.backends.cuda.matmul.allow_fp16_accumulation and wanted != ["z"]:
        raise ValueError(  # PyTorch would refuse the product, with no word of why
            f"{options.layer}: torch.backends.cuda.matmul.allow_fp16_accumulation must be False for the weights' "
            "gradients, which are summed in float32, got True"
        )
    if options.layer != "pair_bias":
        grad_out = _with_vector_rows(real_pairs(grad_out, options.length))
    if saved is None:  # under vmap, or in a program that was traced with no gradients
        outputs = _allocate(inputs, options, saves=True)
        if _saved_bytes(inputs, options) != 0:
            _launch(outputs, inputs, options, saves=True)
        saved = outputs.saved
    settings = (_allows_tf32(options), torch.are_deterministic_algorithms_enabled())
    grad_z, *grad_parameters = grads
    if grad_z is not None and options.length is not None:
        write_padding(grad_z, tensors.grad_out if options.residual else None, options.length)
        grad_z = real_pairs(grad_z, options.length)
    call(_backward_into, *library_arguments(inputs, options), *settings, saved, grad_out, grad_z, grad_parameters)


forward = Pass("pair_layer", _allocate, _launch, _save, _differentiate, private="saved", check_devices=_check_devices)
backward = Pass("pair_layer_backward", _allocate_backward, _launch_backward)
