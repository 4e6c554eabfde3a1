"""The fused attention kernels that FlashAttention leaves out."""

from sidelong import _flops, _vmap, nn, reference  # noqa: F401 - the first two register their rules with PyTorch
from sidelong._edge_order import Edges
from sidelong._edges import edge_attention, edge_dot, edge_gat, edge_gatv2, edge_softmax, edge_softmax_sum, edge_sum
from sidelong._kernels import available_kernels, force_kernel, kernel_for, record_kernels
from sidelong._neighbors import farthest_points, nearest_neighbors
from sidelong._pair_attention import pair_attention
from sidelong._pair_layers import pair_bias, transition, triangle_attention, triangle_multiplication
from sidelong._residual import residual_add, residual_norm
from sidelong._softmax import softmax

__all__ = [
    "Edges",
    "available_kernels",
    "edge_attention",
    "edge_dot",
    "edge_gat",
    "edge_gatv2",
    "edge_softmax",
    "edge_softmax_sum",
    "edge_sum",
    "farthest_points",
    "force_kernel",
    "kernel_for",
    "nearest_neighbors",
    "nn",
    "pair_attention",
    "pair_bias",
    "record_kernels",
    "reference",
    "residual_add",
    "residual_norm",
    "softmax",
    "transition",
    "triangle_attention",
    "triangle_multiplication",
]
__version__ = "0.1.0"
