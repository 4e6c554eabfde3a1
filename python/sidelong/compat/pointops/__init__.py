"""Pointcept's `pointops`: all that its Point Transformer V1 and V2 call, and the attention steps."""

import sys
from importlib.util import find_spec

from sidelong.compat.pointops._attention import (
    attention_fusion_step,
    attention_fusion_step_backward_cuda,
    attention_fusion_step_forward_cuda,
    attention_relation_step,
    attention_relation_step_backward_cuda,
    attention_relation_step_forward_cuda,
)
from sidelong.compat.pointops._neighbors import (
    batch2offset,
    farthest_point_sampling,
    grouping,
    interpolation,
    knn_query,
    knn_query_and_group,
    offset2batch,
)

__all__ = [
    "attention_fusion_step",
    "attention_fusion_step_backward_cuda",
    "attention_fusion_step_forward_cuda",
    "attention_relation_step",
    "attention_relation_step_backward_cuda",
    "attention_relation_step_forward_cuda",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "install",
    "interpolation",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
]


def install() -> bool:
    """Makes this module importable as `pointops`, unless that package is installed.

    Call it before importing the model. Returns whether that name now gives sidelong's functions.
    """
    if "pointops" not in sys.modules and find_spec("pointops") is None:
        sys.modules["pointops"] = sys.modules[__name__]
    return sys.modules.get("pointops") is sys.modules[__name__]
