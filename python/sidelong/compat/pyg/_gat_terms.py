"""GAT's terms: for each head, the products of a node's features with the attention's vectors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sidelong import Edges
from sidelong import _edges_autograd as passes
from sidelong._arguments import autocast_type
from sidelong._edges import prepare
from sidelong._operators import is_traced


def dot_each_head(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Of `[..., heads * dim]` with each `[1, heads, dim]`: one float32 product, by a block-diagonal matrix."""
    with torch.autocast(x.device.type, enabled=False):
        return linear(x.float(), _block_diagonal(*vectors)).chunk(len(vectors), -1)


def _block_diagonal(*vectors: Tensor) -> Tensor:
    """`[vectors * heads, heads * dim]`."""
    _, heads, dim = vectors[0].shape
    return torch.diag_embed(torch.cat(vectors).float().mT, dim1=1, dim2=2).reshape(len(vectors) * heads, heads * dim)


def is_plain_float32(x: Tensor, *others: Tensor | None) -> bool:
    """Whether `GatWithTerms` can take these."""
    return not is_traced((x, *others)) and x.dtype == torch.float32 and autocast_type(x) is None


class GatWithTerms(torch.autograd.Function):
    """`edge_gat` of `x` and of both its terms. On all but large graphs the host bounds the layer, and this is one
    node of autograd's graph in place of ten.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        source_vector: Tensor,
        target_vector: Tensor,
        edge_term: Tensor | None,
        keep: Tensor | None,
        edges: Edges,
        negative_slope: float,
    ) -> Tensor:
        blocks = _block_diagonal(source_vector, target_vector)
        required = _with_terms(x, blocks)
        optional = {"edge_term": edge_term, "keep": keep}
        tensors, ctx.options = prepare("edge_gat", edges, required, optional, None, negative_slope)
        outputs = passes.forward.allocate(tensors, ctx.options)
        passes.forward.launch(outputs, tensors, ctx.options)
        ctx.save_for_backward(x, source_vector, target_vector, edge_term, blocks, *tensors, *outputs)
        return outputs.out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, source_vector, target_vector, edge_term, blocks, *saved = ctx.saved_tensors
        tensors = passes.BackwardInputs._make((*saved, grad_out))
        if torch.is_grad_enabled():  # a second derivative must find its way from these to the inputs
            blocks = _block_diagonal(source_vector, target_vector)
            v, target_term, source_term = _with_terms(x, blocks).values()
            scores = None if edge_term is None else edge_term.flatten(0, -2)
            tensors = tensors._replace(q=target_term, k=source_term, v=v, scores=scores)

        of_x, of_source, of_target, of_edges = ctx.needs_input_grad[:4]
        wanted = ["q", "k"] * (of_x or of_source or of_target) + ["v"] * of_x + ["scores"] * of_edges
        grads: Any = passes.BackwardOutputs._make(passes.backward(tensors, ctx.options, wanted))
        grad_x = grad_source = grad_target = None
        grad_terms: Any = None if grads.q is None else torch.cat([grads.k, grads.q], 1)
        if of_source or of_target:
            _, heads, dim = source_vector.shape
            grad_blocks = grad_terms.T.mm(x).view(2, heads, heads, dim)
            grad_source, grad_target = grad_blocks.diagonal(dim1=1, dim2=2).mT.chunk(2)
        if of_x:
            grad_x = grads.v.flatten(1).addmm_(grad_terms, blocks)
        return grad_x, grad_source, grad_target, grads.scores.view_as(edge_term) if of_edges else None, None, None, None


def _with_terms(x: Tensor, blocks: Tensor) -> dict[str, Tensor]:
    """The arguments of `edge_gat`."""
    source_term, target_term = linear(x, blocks).chunk(2, 1)
    return {"v": x.unflatten(1, (len(blocks) // 2, -1)), "target_term": target_term, "source_term": source_term}
