"""`sidelong demo --structure`, on files as users have them."""

import gzip

import gemmi
import pytest
import torch

from sidelong.__main__ import main
from sidelong._cli.demo.structure import CHAIN_BREAK, built_in, read

POSITIONS = built_in().positions[:40]


def atom(record, name, residue, chain, number, position, element="C", conformer=" ", insertion=" "):
    x, y, z = position
    place = f"{name:<4}{conformer}{residue:>3} {chain}{number:4d}{insertion}"
    return f"{record:<6}    1 {place}   {x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00          {element:>2}"


def make_pdb():
    """A chain with a gap, an insertion and two conformers; DNA; a ligand, an ion and water; a second model."""
    at, far = iter(POSITIONS.tolist()), (99, 99, 99)
    lines = ["MODEL        1"]
    for number in [*range(1, 11), *range(21, 31)]:
        lines.append(atom("ATOM", " N", "ALA", "A", number, far, "N"))
        lines.append(atom("ATOM", " CA", "ALA", "A", number, next(at), conformer="A" if number == 3 else " "))
        lines += [atom("ATOM", " CA", "ALA", "A", number, far, conformer="B")] * (number == 3)
    lines += [atom("HETATM", " CA", "MSE", "A", 30, next(at), insertion="A"), "TER"]
    lines += [*(atom("ATOM", " C1'", "DA", "B", number, next(at)) for number in (1, 2, 3)), "TER"]
    lines += [atom("HETATM", name, "GOL", "C", 1, next(at), name[1]) for name in (" C1", " O1", " C2")]
    lines += [atom("HETATM", " H1", "GOL", "C", 1, far, "H"), atom("HETATM", "CA", "CA", "C", 2, next(at), "CA")]
    lines += [atom("HETATM", " O", "HOH", "C", 3, far, "O"), "ENDMDL"]
    return "\n".join([*lines, "MODEL        2", atom("ATOM", " CA", "ALA", "A", 1, far), "ENDMDL", "END", ""])


def make_mmcif():
    structure = gemmi.read_pdb_string(make_pdb())
    structure.setup_entities()
    return structure.make_mmcif_document().as_string()


SAVED = {
    "plain": str.encode,
    "gzipped": lambda text: gzip.compress(text.encode()),
    "on Windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("make", [make_pdb, make_mmcif])
def test_tokens(tmp_path, make, saved):
    path = tmp_path / "download.txt"
    path.write_bytes(SAVED[saved](make()))
    structure = read(path)
    torch.testing.assert_close(structure.positions, POSITIONS[:28], atol=1e-3, rtol=0)
    protein, others = [1] * 9 + [11] + [1] * 10, [CHAIN_BREAK, 1, 1, CHAIN_BREAK, 0, 0, CHAIN_BREAK]
    assert structure.places.diff().tolist() == protein + others


def test_demo_trains_on_it(tmp_path, capsys):
    path = tmp_path / "[red] $1_$.cif.gz"
    path.write_bytes(gzip.compress(make_mmcif().encode()))
    main(["demo", "--device", "cpu", "--steps", "4", "--structure", str(path), "--picture", str(tmp_path / "maps.png")])
    printed = capsys.readouterr().out
    assert f"Data: {path.name}." in printed
    assert "all 28 tokens" in printed
    assert "nan" not in printed


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "--structure must"),
        (b">sequence\nMKTAYIAKQR\n", "--structure must"),
        (gzip.compress(make_pdb().encode())[:-40], "must be a PDB or mmCIF file"),
        (b"data_x\nloop_\n_atom_site.id\n_atom_site.type_symbol\n1\n", "must be a PDB or mmCIF file"),
        ("\n".join(make_pdb().splitlines()[1:7]).encode(), "at least 8 residues or ligand atoms, got 3"),
    ],
)
def test_bad_file(tmp_path, contents, message):
    path = tmp_path / "structure.pdb"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        main(["demo", "--device", "cpu", "--structure", str(path)])
