"""Trains a graph transformer to recover a signal that is smooth over a graph from a noisy copy of it."""

import argparse

import torch
from torch import Tensor, nn
from training import add_flags, fit

import sidelong
from sidelong import reference
from sidelong._cli.arrays import read_edge_index
from sidelong._cli.failures import explained

HEADS, DIM = 4, 8
WIDTH = HEADS * DIM
CHANNELS = 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.bias = nn.Linear(2, HEADS)
        self.mix = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor, edges: sidelong.Edges, edge_features: Tensor, fused: bool) -> Tensor:
        q, k, v = self.project(x).view(-1, 3, HEADS, DIM).unbind(1)
        attend = sidelong.edge_attention if fused else reference.edge_attention
        return x + self.mix(attend(q, k, v, edges, edge_bias=self.bias(edge_features)).flatten(1))


class GraphTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(CHANNELS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, CHANNELS)

    def forward(self, x: Tensor, edges: sidelong.Edges, edge_features: Tensor, fused: bool) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, edges, edge_features, fused)
        return self.head(x)


def make_graph(nodes: int = 2000, size: int = 50) -> Tensor:
    """Communities of `size` nodes, with edges both ways."""
    first = torch.randint(nodes, (4 * nodes,))
    pairs = torch.stack([first, first // size * size + torch.randint_like(first, size)])
    return torch.cat([pairs, pairs.flip(0)], 1)


@explained()
def main(arguments: list[str] | None = None) -> list[list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser, read_edge_index, "indices [2, edges] or [edges, 2], sources first")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    edge_index = (make_graph() if options.data is None else options.data).to(options.device)
    nodes = int(edge_index.max()) + 1
    edges = sidelong.Edges.from_edge_index(edge_index, nodes, nodes)  # sorted once, for every layer and step
    edge_features = edge_index[1].bincount(minlength=nodes).float().log1p()[edge_index.T]

    signal = torch.randn(nodes, 1, CHANNELS, device=options.device)
    # Equal logits give the mean of the neighbours. A node keeps some of its own signal, in case it has none.
    for _ in range(4):
        signal = 0.1 * signal + sidelong.edge_softmax_sum(signal.new_zeros(edges.shape), signal, edges)
    signal = signal.squeeze(1) / signal.std()

    noisy = signal + torch.randn_like(signal)
    model = GraphTransformer().to(options.device)
    print(f"{nodes:,} nodes, {edge_index.shape[1]:,} edges")
    loss = nn.MSELoss()
    return [fit(model, lambda m, fused: loss(m(noisy, edges, edge_features, fused), signal), options.steps)]


if __name__ == "__main__":
    main()
