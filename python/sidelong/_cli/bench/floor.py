"""The least time that the hardware allows for some work."""

from dataclasses import dataclass
from functools import cache

import torch

from sidelong._cli.measure import call_ms

# Measured on an H100 80GB HBM3 at 700 W, per millisecond.
H100_EXPONENTIALS = 4.12e9
H100_FLOPS = 900e9
H100_BYTES = 3.02e9


@dataclass(frozen=True)
class Cost:
    exponentials: int
    flops: int
    bytes: int


@cache
def cpu_flops() -> float:
    """Per millisecond, of a large float32 matrix product on PyTorch's threads, at its best."""
    size = 2048
    matrix = torch.randn(size, size)
    return 2 * size**3 / min(call_ms(lambda: matrix @ matrix, matrix.device, 1) for _ in range(10))


def floor_ms(cost: Cost, device: torch.device) -> float:
    if device.type == "cpu":
        return cost.flops / cpu_flops()
    return max(cost.exponentials / H100_EXPONENTIALS, cost.flops / H100_FLOPS, cost.bytes / H100_BYTES)
