"""The layers as subclasses of PyG's own, so that its tools know them."""

from functools import wraps
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from sidelong import Edges
from sidelong.compat.pyg._forward import Features, Result, check_dropout, count, split_features, transformer_conv
from sidelong.compat.pyg._message_passing import FusedMessagePassing, Unpadded


class TransformerConv(FusedMessagePassing, pyg.TransformerConv):  # type: ignore[misc]
    """PyG's graph transformer layer. It runs on sidelong's kernels wherever they can express the call."""

    # PyG reads the next comment. It caches sources by the class's name, so ours hides that of its own layer.
    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    @wraps(pyg.TransformerConv.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        check_dropout("TransformerConv", self.dropout)

    def forward(
        self,
        x: Features,
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """As in PyG, True and False both ask for the weights. `edge_index` may also be a `sidelong.Edges`."""
        sources, _ = split_features("TransformerConv", x)
        reason = self._reason_for_pyg(sources, edge_index)
        if reason is None:
            return transformer_conv(self, x, edge_index, edge_attr, return_attention_weights)

        count(f"pyg:{reason}")
        if not isinstance(edge_index, Edges):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        real = Unpadded(edge_index, self.flow)
        if edge_attr is not None and self.lin_edge is None:
            edge_attr = edge_attr.expand(*edge_index.shape, self.heads, self.out_channels)
        edge_attr = None if edge_attr is None else real.select(edge_attr)
        out, (_, weights) = super().forward(x, real.edge_index, edge_attr, return_attention_weights=True)
        return out if return_attention_weights is None else (out, (edge_index, real.pad(weights)))

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets PyG's own layer. That would lose what a subclass adds, so a subclass is left as it is."""
        return self._as_pygs(pyg.TransformerConv) if type(self) is TransformerConv else self
