"""The tokens of a structure, as AlphaFold 3 has them: one for each residue, and one for each heavy atom of a ligand."""

import gzip
import zlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

FEWEST_TOKENS = 8
CHAIN_BREAK = 100  # how far apart along the sequence two chains count as
_CENTRES = ("CA", "C1'")  # of an amino acid and of a nucleotide


@dataclass(frozen=True)
class Structure:
    positions: Tensor  # [tokens, 3], in angstroms
    places: Tensor  # along the sequence. They jump at a gap and between chains, and a ligand's atoms share one.
    credit: str


def built_in() -> Structure:
    """The alpha carbons of human ACE2 (597) and a coronavirus spike domain (194)."""
    with files(__package__).joinpath("protein_ca.npy").open("rb") as file:
        positions = torch.from_numpy(numpy.load(file))
    places = torch.arange(len(positions))
    places[597:] += CHAIN_BREAK
    return Structure(positions, places, "Protein Data Bank entry 7DDO (CC0); Niu et al., EMBO Journal 40, 2021")


def read(path: Path) -> Structure:
    """The first model of a PDB or mmCIF file, with its first conformers, and without water."""
    parsed = _parse(path)
    parsed.remove_alternative_conformations()
    parsed.remove_hydrogens()
    parsed.remove_waters()
    positions, places, place = [], [], 0
    for chain in parsed[0] if len(parsed) else ():
        number = None
        for residue in chain:
            centres = [atom for atom in residue if atom.name in _CENTRES and atom.element.name == "C"]
            own = residue.seqid.num if centres else None
            place += CHAIN_BREAK if own is None or number is None else max(1, own - number)
            number = own
            for atom in centres[:1] or residue:
                positions.append(atom.pos.tolist())
                places.append(place)
    known = torch.tensor(positions).view(-1, 3).isfinite().all(1)
    if (count := int(known.sum())) < FEWEST_TOKENS:
        raise SystemExit(
            f"--structure must have at least {FEWEST_TOKENS} residues or ligand atoms, got {count} in {path}"
        )
    return Structure(torch.tensor(positions)[known], torch.tensor(places)[known], path.name)


def _parse(path: Path) -> Any:
    """By its contents, since a download often has the wrong suffix."""
    try:
        import gemmi
    except ModuleNotFoundError:
        raise SystemExit("--structure needs gemmi: pip install 'sidelong[cli]'") from None
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        text = "\n".join(data.decode(encoding, errors="replace").splitlines())
        return gemmi.read_structure_string(text + "\n", format=gemmi.CoorFormat.Detect)
    except (OSError, EOFError, zlib.error, RuntimeError, ValueError) as error:
        raise SystemExit(f"--structure must be a PDB or mmCIF file, gzipped or not, got {path}: {error}") from None
