"""The layers' forward passes on sidelong's kernels. Each reads a layer by the names of PyG's attributes."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

import sidelong
from sidelong import Edges
from sidelong._arguments import check_tensors
from sidelong._edge_order import split_edge_index
from sidelong.compat._edge_cache import edges_for

Features = Tensor | tuple[Tensor, Tensor]  # of all nodes, or of the sources and of the targets
Result = Tensor | tuple[Tensor, tuple[Tensor | Edges, Tensor]]

calls: Counter[str] = Counter()
"""How many layers have taken each path: "edge_attention", or "pyg:" and the reason. Compiled code is not counted."""


def count(path: str) -> None:
    if not torch.compiler.is_compiling():  # the compiler would make a graph for each count
        calls[path] += 1


def check_dropout(layer: str, dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"{layer}: dropout must be from 0 to 1, got {dropout}")


def split_features(layer: str, x: Features) -> tuple[Tensor, Tensor]:
    sources, targets = x if isinstance(x, (tuple, list)) else (x, x)
    check_tensors(layer, {"x": sources, "x[1]": targets}, {})
    return sources, targets


def sort_edges(edge_index: Tensor | Edges, flow: str, num_targets: int, num_sources: int) -> Edges:
    if isinstance(edge_index, Edges):
        return edge_index
    first, second = split_edge_index(edge_index)
    target, source = (second, first) if flow == "source_to_target" else (first, second)
    return edges_for(target, source, num_targets, num_sources)


def transformer_conv(
    layer: Any, x: Features, edge_index: Tensor | Edges, edge_attr: Tensor | None, return_attention_weights: bool | None
) -> Result:
    sources, targets = split_features("TransformerConv", x)
    check_tensors("TransformerConv", {}, {"edge_attr": edge_attr})
    edges = sort_edges(edge_index, layer.flow, targets.shape[0], sources.shape[0])
    split = (layer.heads, layer.out_channels)
    q = layer.lin_query(targets).unflatten(-1, split)
    k, v = layer.lin_key(sources).unflatten(-1, split), layer.lin_value(sources).unflatten(-1, split)

    edge_key = edge_value = keep = None
    if layer.lin_edge is not None:
        if edge_attr is None:
            raise ValueError("TransformerConv: edge_attr must be given to a layer with edge_dim, got None")
        edge_key = edge_value = layer.lin_edge(edge_attr).unflatten(-1, split)
    elif edge_attr is not None:  # PyG adds it to the values as it is
        edge_value = edge_attr.to(v.dtype).expand(*edges.shape, *split)
    if layer.training and layer.dropout > 0:
        keep = nn.functional.dropout(q.new_ones((*edges.shape, layer.heads), dtype=torch.float32), layer.dropout)
    out = sidelong.edge_attention(q, k, v, edges, edge_key=edge_key, edge_value=edge_value, keep=keep)
    count("edge_attention")

    out = out.flatten(1) if layer.concat else out.mean(1)
    if layer.lin_beta is not None:
        skip = layer.lin_skip(targets)
        out = torch.lerp(out, skip, layer.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid())
    elif layer.root_weight:
        out = out + layer.lin_skip(targets)
    if return_attention_weights is None:
        return out
    logits = sidelong.edge_dot(q, k, edges)
    if edge_key is not None:
        logits = logits + (q[edges.target] * edge_key).sum(-1)
    return out, (edge_index, sidelong.edge_softmax(logits * layer.out_channels**-0.5, edges))
