"""What `boltz predict` would download, made here: its table of molecules, and a narrow model with seeded weights."""

import pickle
from dataclasses import asdict

import torch

from sidelong._cli.bench.model_blocks import randomize
from sidelong._cli.bench.whole_models import Effort, boltz_arguments


def write_molecules(folder):
    from boltz.data import const
    from rdkit import Chem
    from rdkit.Chem import AllChem

    folder.mkdir(parents=True)
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    for name in const.canonical_tokens:
        molecule = Chem.MolFromSequence("A" if name == "UNK" else const.prot_token_to_letter[name])
        for atom in molecule.GetAtoms():
            atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
            atom.SetBoolProp("leaving_atom", atom.GetProp("name") == "OXT")
        AllChem.Compute2DCoords(molecule)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(molecule))


def write_cache(folder):
    import pytorch_lightning
    from boltz.main import MSAModuleArgs, PairformerArgsV2
    from boltz.model.models.boltz2 import Boltz2
    from pytorch_lightning.utilities import AttributeDict

    write_molecules(folder / "mols")
    for unused in ("mols.tar", "boltz2_aff.ckpt"):
        (folder / unused).touch()
    # The command sets the depth of the trunk, so only the widths can be small.
    arguments = boltz_arguments(Effort(blocks=1)) | {"atom_s": 16, "token_s": 32, "token_z": 16}
    arguments |= {"pairformer_args": asdict(PairformerArgsV2()), "msa_args": asdict(MSAModuleArgs())}
    arguments["training_args"] = AttributeDict(max_lr=0, weight_decay=0, diffusion_multiplicity=1, recycling_steps=0)
    module = randomize(Boltz2(**arguments))
    saved = {"state_dict": module.state_dict(), "hyper_parameters": dict(module.hparams)}
    torch.save(saved | {"pytorch-lightning_version": pytorch_lightning.__version__}, folder / "boltz2_conf.ckpt")
