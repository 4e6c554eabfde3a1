"""The demo's task: fill in a real protein's distance map from a random part of it."""

from dataclasses import dataclass
from importlib.resources import files

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

# protein_ca.npy: the alpha carbons, in angstroms, of human ACE2 (597) and a coronavirus spike domain (194).
CREDIT = "Protein Data Bank entry 7DDO (CC0); Niu et al., EMBO Journal 40, 2021"

GIVEN = 0.3  # the share of the distances that the model sees


def load_distances(device: torch.device) -> Tensor:
    with files(__package__).joinpath("protein_ca.npy").open("rb") as file:
        positions = torch.from_numpy(numpy.load(file)).to(device)
    return torch.linalg.vector_norm(positions[:, None] - positions, dim=-1)


@dataclass(frozen=True)
class Example:
    """All are `[length, length]` and symmetric."""

    distances: Tensor
    real: Tensor  # both residues exist; the rest is padding
    given: Tensor

    @property
    def hidden(self) -> Tensor:
        return self.real & ~self.given


def sample(protein: Tensor, length: int, generator: torch.Generator) -> Example:
    """A stretch of the chain that fills most of `length`, or the whole protein if that fits, then padding."""
    residues = len(protein)
    if length < residues:
        residues = int(torch.randint(length - length // 8, length, (), generator=generator))
    first = int(torch.randint(len(protein) - residues + 1, (), generator=generator))
    distances = protein[first : first + residues, first : first + residues]
    given = (torch.rand(residues, residues, generator=generator).to(protein.device) < GIVEN).triu(1)
    given = given | given.T | (distances == 0)
    return Example(*(pad(x, (0, length - residues) * 2) for x in (distances, torch.ones_like(given), given)))
