"""The diffusion loop of whole models. On a GPU, each test runs with and without CUDA graphs."""

import gc
import os
import weakref
from dataclasses import replace

import pytest
import torch

from sidelong.compat import models
from sidelong.compat.models import _diffusion
from support.models import installed, left_to_model, needs
from support.whole_models import EFFORT, SMALL, errors, line_for, predict, some_whole_models, whole_model

BEFORE = "diffusion step, before the replays"


@pytest.fixture(params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu("sm80")) for x in ("cuda", "graph"))])
def model_device(request, monkeypatch):
    monkeypatch.setenv("SIDELONG_CUDA_GRAPHS", str(int(request.param == "graph")))
    return "cpu" if request.param == "cpu" else "cuda"


def replays():
    return models.calls[
        "diffusion step, as a CUDA graph" if os.environ["SIDELONG_CUDA_GRAPHS"] == "1" else "diffusion step, replayed"
    ]


def assert_as_unpatched(model, device, **settings):
    exact = predict(model, device, **settings)
    with installed(line_for(model)):
        assert max(errors(predict(model, device, **settings), exact).values()) < 1e-5


@some_whole_models("boltz", "openfold3", "protenix")
def test_a_folder_of_inputs_leaves_nothing_behind(model, model_device):
    held = []
    gc.collect()
    for tokens in (12, 19, 12):
        assert_as_unpatched(model, model_device, target=replace(SMALL, tokens=tokens), mode=torch.no_grad)
        assert (models.calls[BEFORE], replays()) == (2, EFFORT.steps - 2)
        held.append(torch.cuda.memory_allocated() if model_device == "cuda" else 0)
    assert not any(type(each) is _diffusion._Denoiser for each in gc.get_objects())
    assert held[2] == held[0]


@some_whole_models("boltz", "openfold3", "protenix")
def test_the_biases_are_freed_without_the_collector(model, monkeypatch):
    """The confidence head, which comes next, needs their memory."""
    biases, record = [], _diffusion.record

    def recording(*args):
        result, tape = record(*args)
        attentions = [step for step in tape.steps if step.operator is torch.ops.sidelong._pair_attention.default]
        biases.extend(weakref.ref(step.args[3]) for step in attentions)
        return result, tape

    monkeypatch.setattr(_diffusion, "record", recording)
    gc.disable()
    try:
        with installed(model):
            predict(model, "cpu")
        assert [bias() is None for bias in biases] == [True] * 3
    finally:
        gc.enable()


@some_whole_models("boltz", "boltz1", "boltzgen", "openfold3", "protenix")
def test_no_step_works_on_the_pair_tensor(model, monkeypatch):
    """Its conditioning, and each layer's bias, are computed before the replays. Only attention reads a bias."""
    tapes = []
    record = _diffusion.record
    monkeypatch.setattr(_diffusion, "record", lambda *args: tapes.append(record(*args)) or tapes[-1])
    with installed(line_for(model)):
        predict(model, "cpu")
    ((_, tape),) = tapes
    assert len(tape.steps) > 50
    for step in tape.steps:
        views = [x.layout[0] for x in step.args if getattr(x, "slot", None) is not None and x.layout]
        sizes = views + [x.shape for x in step.args if torch.is_tensor(x)]
        of_pairs = any(list(size).count(SMALL.tokens) > 1 or SMALL.tokens**2 in size for size in sizes)
        assert not of_pairs or step.operator is torch.ops.sidelong._pair_attention.default


@needs("boltz")
def test_boltz_steering_with_uneven_batches_of_particles(model_device, monkeypatch):
    module = whole_model("boltz", model_device).module
    steering = {"fk_steering": True, "num_gd_steps": 2, "fk_resampling_interval": 2}
    monkeypatch.setattr(module, "steering_args", module.steering_args | steering)
    monkeypatch.setitem(module.steering_args, "num_particles", 5)
    sampler = module.structure_module  # its ten particles go in batches of four, four and two
    monkeypatch.setitem(
        vars(sampler), "sample", lambda **x: type(sampler).sample(sampler, **x | {"max_parallel_samples": 4})
    )
    none, no_values = torch.zeros(1, 4, 0, dtype=torch.long), torch.zeros(1, 0)
    features = {
        **dict.fromkeys(("chiral_atom_index", "stereo_bond_index"), none),
        **dict.fromkeys(
            ("connected_atom_index", "connected_chain_index", "symmetric_chain_index", "rdkit_bounds_index"),
            none[:, :2],
        ),
        **dict.fromkeys(
            (
                "chiral_atom_orientations",
                "stereo_bond_orientations",
                "rdkit_bounds_angle_mask",
                "rdkit_bounds_bond_mask",
            ),
            no_values.bool(),
        ),
        **dict.fromkeys(("rdkit_lower_bounds", "rdkit_upper_bounds"), no_values),
        "planar_bond_index": torch.zeros(1, 6, 0, dtype=torch.long),
        "contact_pair_index": torch.tensor([[[0], [105]]]),
        "contact_union_index": torch.tensor([[0]]),
        "contact_negation_mask": torch.tensor([[True]]),
        "contact_thresholds": torch.tensor([[4.0]]),
    }
    assert_as_unpatched("boltz", model_device, **features)
    assert (models.calls[BEFORE], replays()) == (4, 3 * EFFORT.steps - 4)


@needs("boltz")
@pytest.mark.parametrize(
    ("kind", "warns"), [("rotated", False), ("mirrored", False), ("collapsed", True), ("few", True)]
)
def test_boltz_alignment(model_device, kind, warns, capsys):
    from boltz.model.modules import diffusionv2

    torch.manual_seed(0)
    moving = torch.randn(3, 50, 3, device=model_device) * torch.tensor([1, 2, 3], device=model_device) + 5
    fixed = moving.roll(1, -1) * (-1 if kind == "mirrored" else 1) + 0.1 * torch.randn_like(moving)
    fixed[1] *= kind != "collapsed"
    mask = (torch.arange(50, device=model_device) < (3 if kind == "few" else 45)).float().expand(3, 50)
    given = moving, fixed, torch.rand_like(mask), mask
    exact = diffusionv2.weighted_rigid_align(*given)
    capsys.readouterr()
    with installed("boltz"):
        ours = _diffusion.sampler(diffusionv2.weighted_rigid_align)(*given)
    torch.testing.assert_close(ours, exact, atol=3e-5, rtol=0)
    assert ("cannot return a unique rotation" in capsys.readouterr().out) == warns


@needs("protenix")
@pytest.mark.parametrize("rho", [0.0, 0.1], ids=["after the denoiser", "through the denoiser"])
def test_protenix_guidance(model_device, monkeypatch, rho):
    module = whole_model("protenix", model_device).module
    guidance = {
        "enable": True,
        "rho": rho,
        "mu": 0.1,
        "terms": {"InterchainBondPotential": {"interval": 1, "weight": 0.15, "buffer": 2.0}},
    }
    monkeypatch.setitem(module.configs.sample_diffusion._fields, "guidance", guidance)
    bond = torch.tensor([[0], [129]])
    assert_as_unpatched("protenix", model_device, mode=torch.no_grad, interchain_bond_index=bond)
    assert replays() == EFFORT.steps - 2
    assert left_to_model() == (["model: a diffusion step, since a gradient is wanted"] if rho else [])


@needs("protenix")
def test_protenix_without_its_own_caches_and_one_sample_at_a_time(model_device, monkeypatch):
    module = whole_model("protenix", model_device).module
    monkeypatch.setattr(module, "enable_diffusion_shared_vars_cache", False)
    monkeypatch.setattr(module, "enable_efficient_fusion", False)
    monkeypatch.setitem(module.configs.infer_setting._fields, "sample_diffusion_chunk_size", 1)
    assert_as_unpatched("protenix", model_device)
    assert replays() == 2 * EFFORT.steps - 2


@needs("boltz")
def test_a_hook_inside_the_denoiser_sees_every_step(model_device):
    seen = []
    norm = whole_model("boltz", model_device).module.structure_module.score_model.a_norm
    with norm.register_forward_hook(lambda *_: seen.append(1)), installed("boltz"):
        predict("boltz", model_device)
    assert len(seen) == EFFORT.steps
    assert left_to_model() == ["model: a diffusion step, since a sublayer has hooks"]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@some_whole_models("boltz", "protenix")
def test_replays_keep_autocasts_precision(model, model_device, monkeypatch):
    """Against the same layers with no replay, from one embedding of the input.

    On a GPU, Protenix's embedder sums atoms by bfloat16 atomics, so even unpatched runs differ by 1e-3.
    """
    embedder, seen = whole_model(model, model_device).module.input_embedder, []
    with installed(model), embedder.register_forward_hook(lambda *x: seen.append(x[2]) or seen[0].clone()):
        replayed = predict(model, model_device, dtype=torch.bfloat16)
        assert replays() == EFFORT.steps - 2
        monkeypatch.setattr(_diffusion, "obstacle", lambda *_, **__: "of this test")
        direct = predict(model, model_device, dtype=torch.bfloat16)
    assert errors(replayed, direct)["coordinates"] <= (1e-5 if model_device == "cuda" else 0)


@some_whole_models("openfold3", "protenix")
@pytest.mark.gpu("sm80")
@pytest.mark.usefixtures("deterministic")
def test_graphs_in_deterministic_mode(model):
    """Their sums over atoms then take other kernels."""
    assert_as_unpatched(model, "cuda")
    assert models.calls["diffusion step, as a CUDA graph"] == EFFORT.steps - 2
