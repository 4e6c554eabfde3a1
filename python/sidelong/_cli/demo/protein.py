"""The demo's task: fill in a real protein's distance map from a random part of it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from sidelong._cli.demo.structure import Structure

GIVEN = 0.3  # the share of the distances that the model sees


@dataclass(frozen=True)
class Example:
    """All are `[length, length]` and symmetric."""

    distances: Tensor
    separations: Tensor  # along the sequence
    real: Tensor  # both tokens exist; the rest is padding
    given: Tensor

    @property
    def hidden(self) -> Tensor:
        return self.real & ~self.given


def sample(structure: Structure, length: int, generator: torch.Generator, device: torch.device) -> Example:
    """A stretch of the tokens that fills most of `length`, or all of them if they fit, then padding."""
    tokens = total = len(structure.positions)
    if length < total:
        tokens = int(torch.randint(length - length // 8, length, (), generator=generator))
    first = int(torch.randint(total - tokens + 1, (), generator=generator))
    positions, places = (x[first : first + tokens].to(device) for x in (structure.positions, structure.places))
    distances = torch.linalg.vector_norm(positions[:, None] - positions, dim=-1)
    given = (torch.rand(tokens, tokens, generator=generator).to(device) < GIVEN).triu(1)
    given = given | given.T | torch.eye(tokens, dtype=torch.bool, device=device)
    maps = (distances, (places[:, None] - places).abs(), torch.ones_like(given), given)
    return Example(*(pad(x, (0, length - tokens) * 2) for x in maps))
