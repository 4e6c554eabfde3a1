"""Takes one row of a pair bias that is expanded over rows, with no gradient as large as the scores.

Autograd wants a gradient of the expanded shape, which the node of the `expand` then sums over the rows. A slice would
give it the whole gradient in row 0 and zeros in the others, in full. An equal share for each row takes no memory, but
a share is rounded, and in float16 it underflows. So the rows get shares, and what the rounding lost is added to the
node's sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node

# The backward nodes of views that only rename axes. They keep a gradient's stride of 0.
_RENAMES = {f"{name}Backward0" for name in ("Alias", "Permute", "Squeeze", "Transpose", "Unsqueeze", "View")}
_RENAMES |= {"SqueezeBackward1", "SqueezeBackward2"}


def unexpand(bias: Tensor, q: Tensor) -> Tensor:
    """`bias` itself, unless it is expanded over the rows of `q`."""
    if bias.dim() < 4 or bias.shape[-4] == 1 or q.dim() < 4 or bias.shape[-4] != q.shape[-4]:
        return bias
    if bias.numel() == 0:
        return bias.sum(-4, keepdim=True, dtype=bias.dtype)
    if bias.stride(-4) != 0:
        return bias
    if not torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return bias.narrow(-4, 0, 1)
    if bias.dtype == torch.float16 and not _path_to_expand(bias):
        return bias.narrow(-4, 0, 1)  # there is no sum to correct, so only the slice's gradient is right
    if torch._C._are_functorch_transforms_active():
        return bias.narrow(-4, 0, 1) if torch.compiler.is_compiling() else _OneRowUnderTransform.apply(bias)
    return _OneRow.apply(bias)


def _path_to_expand(view: Tensor) -> list[Node]:
    """The nodes from a view back to the first `expand` that made it; none if other operations lie between."""
    path: list[Node] = []
    node = None if torch.compiler.is_compiling() else view.grad_fn
    while node is not None and (node.name() in _RENAMES or node.name() == "ExpandBackward0"):
        path.append(node)
        node = node.next_functions[0][0]
    while path and path[-1].name() in _RENAMES:
        path.pop()
    return path


def _correct_sum(path: list[Node], lost: Tensor) -> None:
    """Sends `lost` down `path` in float32, and adds it to what the last node gives in this backward pass."""
    this_pass = torch._C._current_graph_task_id()
    for node in path:
        lost = node(lost)  # type: ignore[operator]
        if lost is None:  # the caller asked for no gradient beyond this node
            return

    def add_lost(sums: tuple[Tensor, ...], _: object) -> tuple[Tensor] | None:
        if torch._C._current_graph_task_id() != this_pass:
            return None
        hook.remove()
        return ((sums[0] + lost).to(sums[0].dtype),)

    hook = path[-1].register_hook(add_lost)


def _save(ctx: Any, bias: Tensor) -> None:
    ctx.shape = bias.shape
    ctx.path = _path_to_expand(bias) if bias.element_size() == 2 else []


def _share_among_rows(ctx: Any, grad: Tensor) -> Tensor:
    rows = ctx.shape[-4]
    is_compiling = torch.compiler.is_compiling()  # compiled autograd runs no nodes
    if is_compiling and grad.dtype == torch.float16:
        return torch.nn.functional.pad(grad, (0, 0, 0, 0, 0, 0, 0, rows - 1))
    share = grad / rows
    if not is_compiling and ctx.path:
        _correct_sum(ctx.path, ((grad - share * rows).float() / rows).expand(ctx.shape))
    return share.expand(ctx.shape)


class _OneRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor) -> Tensor:
        _save(ctx, bias)
        return bias.narrow(-4, 0, 1)

    backward = staticmethod(_share_among_rows)


class _OneRowUnderTransform(torch.autograd.Function):
    """`torch.func` needs `setup_context`, which makes every call several times as slow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bias: Tensor) -> Tensor:
        return bias.narrow(-4, 0, 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        _save(ctx, *inputs)

    backward = staticmethod(_share_among_rows)
