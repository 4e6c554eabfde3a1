"""The layers' forward passes on sidelong's kernels. Each reads a layer by the names of PyG's attributes.

The projections come before the graph is looked up, so that a GPU has work in the meantime.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

import sidelong
from sidelong import Edges
from sidelong._arguments import check_tensors, refuse_tensor
from sidelong._edges import edge_gat_of_values
from sidelong._gather import gather_rows
from sidelong.compat.pyg._graph import Graph, as_edge_index, edge_features, sort_edges, sort_without_pads
from sidelong.compat.pyg._one_node import LayerTensors, attend_in_one_node

Features = Tensor | tuple[Tensor, Any]  # of all nodes, or of the sources and of the targets
Size = tuple[int, int] | None  # the numbers of sources and targets
Result = Tensor | tuple[Tensor, tuple[Graph, Tensor]]

calls: Counter[str] = Counter()
"""How many layers have taken each path: an operation's name, or "pyg:" and the reason. Compiled code is not counted."""

plain_linears: list[type] = [nn.Linear]  # the classes that do nothing but multiply by their `weight` and add a `bias`


def count(path: str) -> None:
    if not torch.compiler.is_compiling():  # the compiler would make a graph for each count
        calls[path] += 1


def check_dropout(layer: str, dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"{layer}: dropout must be from 0 to 1, got {dropout}")


def split_features(layer: str, x: Features, name: str = "x", needs_targets: bool = True) -> tuple[Tensor, Any]:
    """Those of the sources and of the targets. They may be sparse, since only linear layers read them."""
    sources, targets = x if isinstance(x, (tuple, list)) else (x, x)
    if not isinstance(sources, Tensor):
        refuse_tensor(layer, name, sources)
    if not isinstance(targets, Tensor) and (needs_targets or targets is not None):
        refuse_tensor(layer, f"{name}[1]", targets)
    return sources, targets


def _dropout_mask(layer: Any, edges: Edges) -> Tensor | None:
    if not layer.training or layer.dropout == 0:
        return None
    ones = torch.ones(*edges.shape, layer.heads, dtype=torch.float32, device=edges.device)
    return nn.functional.dropout(ones, layer.dropout)


def transformer_conv(
    layer: Any, x: Features, edge_index: Graph, edge_attr: Tensor | None, return_attention_weights: bool | None
) -> Result:
    sources, targets = split_features("TransformerConv", x)
    check_tensors("TransformerConv", {}, {"edge_attr": edge_attr})
    split = (layer.heads, layer.out_channels)
    q = layer.lin_query(targets).unflatten(-1, split)
    k, v = layer.lin_key(sources).unflatten(-1, split), layer.lin_value(sources).unflatten(-1, split)
    edges = sort_edges(edge_index, layer.flow, targets.shape[0], sources.shape[0])

    edge_key = edge_value = None
    if layer.lin_edge is not None:
        if edge_attr is None:
            raise ValueError("TransformerConv: edge_attr must be given to a layer with edge_dim, got None")
        edge_key = edge_value = layer.lin_edge(edge_attr).unflatten(-1, split)
    elif edge_attr is not None:  # PyG adds it to the values as it is
        edge_value = edge_attr.to(v.dtype).expand(*edges.shape, *split)
    keep = _dropout_mask(layer, edges)
    out = sidelong.edge_attention(q, k, v, edges, edge_key=edge_key, edge_value=edge_value, keep=keep)
    count("edge_attention")

    out = out.flatten(1) if layer.concat else out.mean(1)
    if layer.lin_beta is not None:
        skip = layer.lin_skip(targets)
        out = torch.lerp(out, skip, layer.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid())
    elif layer.root_weight:
        out = out + layer.lin_skip(targets)
    else:
        out = _unsaved(out)
    if return_attention_weights is None:
        return out
    logits = sidelong.edge_dot(q, k, edges)
    if edge_key is not None:
        logits = logits + (q[edges.target] * edge_key).sum(-1)
    return out, (edge_index, sidelong.edge_softmax(logits * layer.out_channels**-0.5, edges))


def gat_conv(
    layer: Any,
    x: Features,
    edge_index: Graph,
    edge_attr: Tensor | None,
    size: Size,
    return_attention_weights: bool | None,
) -> Result:
    sources, targets = split_features("GATConv", x, needs_targets=False)
    check_tensors("GATConv", {}, {"edge_attr": edge_attr})
    num_sources, num_targets = _count_nodes(sources, targets, edge_index, size)
    split = (layer.heads, layer.out_channels)
    of_source, of_target = (layer.lin_src, layer.lin_dst) if layer.lin is None else (layer.lin, layer.lin)
    v = of_source(sources)
    has_one_set = targets is sources and of_target is of_source
    projected_targets = None if has_one_set or targets is None else of_target(targets)
    edges = sort_edges(edge_index, layer.flow, num_targets, num_sources, layer.add_self_loops)
    edge_term = None
    if edge_attr is not None and layer.lin_edge is not None:
        edge_term = _edge_term(layer, edge_features("GATConv", layer, edge_index, edges, edge_attr))
    keep = _dropout_mask(layer, edges)
    count("edge_gat")
    out = None
    if has_one_set and edge_term is None:
        out = attend_in_one_node(layer, edges, keep, LayerTensors(None, v, layer.att_dst, layer.att_src, layer.bias))
    if out is None:
        options = {"edge_term": edge_term, "negative_slope": layer.negative_slope, "keep": keep}
        if has_one_set:
            weight = torch.cat([layer.att_dst, layer.att_src], -1).squeeze(0)
            out = edge_gat_of_values(v.unflatten(-1, split), weight, edges, **options)
        else:
            (source_term,) = _dot_each_head(v, layer.att_src)
            (target_term,) = (
                [source_term.new_zeros(num_targets, layer.heads)]
                if projected_targets is None
                else _dot_each_head(projected_targets, layer.att_dst)
            )
            out = sidelong.edge_gat(target_term, source_term, v.unflatten(-1, split), edges, **options)
        out = _finish_gat(layer, out, targets, layer.att_src)
    if not return_attention_weights:
        return out
    if has_one_set:
        target_term, source_term = _dot_each_head(v, layer.att_dst, layer.att_src)
    total = gather_rows(target_term, edges.target) + gather_rows(source_term, edges.source)
    logits = nn.functional.leaky_relu(total if edge_term is None else total + edge_term, layer.negative_slope)
    return out, _weights_of_gat(layer, edge_index, edges, logits, keep, out.dtype)


def gatv2_conv(
    layer: Any, x: Features, edge_index: Graph, edge_attr: Tensor | None, return_attention_weights: bool | None
) -> Result:
    sources, targets = split_features("GATv2Conv", x)
    check_tensors("GATv2Conv", {}, {"edge_attr": edge_attr})
    split = (layer.heads, layer.out_channels)
    k = layer.lin_l(sources)
    q = k if layer.share_weights and targets is sources else layer.lin_r(targets)
    edges = sort_edges(edge_index, layer.flow, targets.shape[0], sources.shape[0], layer.add_self_loops)

    edge_key = None
    if edge_attr is not None:
        if layer.lin_edge is None:
            raise ValueError("GATv2Conv: edge_attr must be None for a layer with no edge_dim, got a tensor")
        edge_key = layer.lin_edge(edge_features("GATv2Conv", layer, edge_index, edges, edge_attr)).unflatten(-1, split)
    keep, weight = _dropout_mask(layer, edges), layer.att
    count("edge_gatv2")
    out = None
    if edge_key is None:
        out = attend_in_one_node(layer, edges, keep, LayerTensors(q, k, weight, None, layer.bias))
    if out is None:
        v = k.unflatten(-1, split)
        options = {"edge_key": edge_key, "negative_slope": layer.negative_slope, "keep": keep}
        out = sidelong.edge_gatv2(q.unflatten(-1, split), v, v, weight.squeeze(0), edges, **options)
        out = _finish_gat(layer, out, targets, weight)
    if not return_attention_weights:
        return out
    total = (gather_rows(q, edges.target) + gather_rows(k, edges.source)).unflatten(-1, split)
    terms = nn.functional.leaky_relu(total if edge_key is None else total + edge_key, layer.negative_slope) * weight
    return out, _weights_of_gat(layer, edge_index, edges, terms.sum(-1), keep, out.dtype)


def _count_nodes(sources: Tensor, targets: Tensor | None, graph: Graph, size: Size) -> tuple[int, int]:
    """The sources and the targets."""
    if targets is not None:
        num_targets: int | None = targets.shape[0]
    elif size is not None:
        num_targets = size[1]
    else:
        num_targets = graph.num_targets if isinstance(graph, Edges) else None
    counts = (sources.shape[0], sources.shape[0] if num_targets is None else num_targets)
    if size is not None and any(
        given is not None and given != found for given, found in zip(size, counts, strict=True)
    ):
        raise ValueError(f"GATConv: size must be the numbers of sources and targets {counts}, got {size}")
    return counts


def _dot_each_head(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Of `[..., heads * dim]` with each `[1, heads, dim]`: one float32 product, by a block-diagonal matrix."""
    _, heads, dim = vectors[0].shape
    blocks = torch.diag_embed(torch.cat(vectors).float().mT, dim1=1, dim2=2).reshape(len(vectors) * heads, heads * dim)
    with torch.autocast(x.device.type, enabled=False):
        return nn.functional.linear(x.float(), blocks).chunk(len(vectors), -1)


def _edge_term(layer: Any, features: Tensor) -> Tensor:
    """Where `lin_edge` is only a matrix, `att_edge` is folded into it, so that no edge gets `heads * dim` numbers."""
    linear = layer.lin_edge
    if (
        type(linear) not in plain_linears
        or linear.bias is not None
        or linear._forward_pre_hooks
        or linear._forward_hooks
    ):
        return _dot_each_head(linear(features), layer.att_edge)[0]
    folded = (linear.weight.unflatten(0, layer.att_edge.shape[1:]) * layer.att_edge[0, :, :, None]).sum(1)
    return nn.functional.linear(features, folded)


def _finish_gat(layer: Any, out: Tensor, targets: Tensor | None, vector: Tensor) -> Tensor:
    """Under autocast, PyG's result still has the type of the attention's `vector`."""
    out = out.flatten(1) if layer.concat else out.mean(1)
    if layer.res is not None and targets is not None:
        out = out + layer.res(targets)
    return _unsaved(out).to(torch.promote_types(out.dtype, vector.dtype)) if layer.bias is None else out + layer.bias


def _unsaved(out: Tensor) -> Tensor:
    """The backward pass reads the attention's output, and a model may change a layer's in place."""
    return out.clone() if out.requires_grad else out


def _weights_of_gat(
    layer: Any, graph: Graph, edges: Edges, logits: Tensor, keep: Tensor | None, dtype: torch.dtype
) -> tuple[Graph, Tensor]:
    """As in PyG, they are those after dropout, and come with the graph that has the new self loops."""
    weights = sidelong.edge_softmax(logits, edges)
    weights = (weights if keep is None else weights * keep).to(dtype)
    if not layer.add_self_loops:
        return graph, weights
    target = edges.target
    is_real = target >= 0
    return as_edge_index(target, edges.source, layer.flow)[:, is_real], weights[is_real]


def point_transformer_conv(layer: Any, x: Features, pos: Features, edge_index: Graph) -> Tensor:
    """Each channel has a softmax of its own, so it is a head."""
    sources, targets = split_features("PointTransformerConv", x)
    source_pos, target_pos = split_features("PointTransformerConv", pos, "pos")
    counts, placed = (sources.shape[0], targets.shape[0]), (source_pos.shape[0], target_pos.shape[0])
    if placed != counts:
        raise ValueError(f"PointTransformerConv: pos must have x's sources and targets {counts}, got {placed}")
    edges = sort_without_pads(edge_index, layer.flow, counts[1], counts[0], layer.add_self_loops)
    target, source = edges.target.flatten(), edges.source.flatten()
    delta = layer.pos_nn(gather_rows(target_pos, target) - gather_rows(source_pos, source))
    logits = gather_rows(layer.lin_dst(targets), target) - gather_rows(layer.lin_src(sources), source) + delta
    if layer.attn_nn is not None:
        logits = layer.attn_nn(logits)
    v = layer.lin(sources)
    edge_value = delta.to(v.dtype).expand(-1, v.shape[1]).unflatten(0, edges.shape)
    out = sidelong.edge_softmax_sum(logits.unflatten(0, edges.shape), v[..., None], edges, edge_value[..., None])
    count("edge_softmax_sum")
    return _unsaved(out.squeeze(-1))
