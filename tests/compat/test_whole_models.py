"""Each model from its features to its coordinates, with seeded weights, with and without the line."""

import copy

import torch

from sidelong.compat import models
from sidelong.compat.models import _layers
from support.models import assert_matches, installed, left_to_model, needs
from support.whole_models import errors, features_for, line_for, predict, seed, some_whole_models, whole_model

DIFFUSERS = ("boltz", "boltz1", "boltzgen", "openfold3", "protenix")


@some_whole_models(*DIFFUSERS, "esmfold2")
def test_float32_prediction(model, model_device):
    exact = predict(model, model_device)
    weights = copy.deepcopy(whole_model(model, model_device).module.state_dict())
    with installed(line_for(model)):
        ours = predict(model, model_device, kernels=True)
    assert max(errors(ours, exact).values()) < 1e-5
    assert not left_to_model()
    layers = {"triangle_multiplication", "transition", "pair_bias"}
    assert models.calls.keys() >= (layers if model == "esmfold2" else layers | {"triangle_attention", "pair_attention"})
    torch.testing.assert_close(whole_model(model, model_device).module.state_dict(), weights, atol=0, rtol=0)


@some_whole_models(*DIFFUSERS, "esmfold2")
def test_no_pair_layer_is_left_out(model):
    """In the trunk, the MSA module, the templates or the confidence head: none may call its own norm."""
    called = set()
    names = {module: name for name, module in whole_model(model, "cpu").module.named_modules()}
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(names.get(module, ""))):
        predict(model, "cpu")
        of_pairs = ("tri_mul", "tri_att", "transition_z", "z_transition", "pair_transition")
        norms = {name for name in called if "norm" in name.rpartition(".")[2] and any(x in name for x in of_pairs)}
        called.clear()
        with installed(line_for(model)):
            predict(model, "cpu", kernels=True)
    assert len(norms) > 15
    assert not norms & called


@needs("protenix")
def test_protenix_confidence_keeps_one_pair_tensor(monkeypatch):
    """Its trunk's first layers make a new one, since there the caller may still hold the old."""
    in_place, update = [], _layers.update

    def spy(layer, *args, **options):
        if layer.keywords.get("direction") == "outgoing":
            in_place.append(options["inplace"])
        return update(layer, *args, **options)

    monkeypatch.setattr(_layers, "update", spy)
    with installed("protenix"):
        predict("protenix", "cpu", kernels=True)
    assert in_place[-3:] == [False, True, True]  # the trunk's last block, then each sample's


def boltz_step(module, features):
    out = module(features, recycling_steps=1, num_sampling_steps=2, multiplicity_diffusion_train=2)
    return out["pdistogram"], out["denoised_atom_coords"], out["pae_logits"], out["plddt_logits"]


def openfold3_step(module, features):
    return module.run_trunk(features, num_cycles=2)[1:]


def protenix_step(module, features):
    from protenix.model.protenix import update_input_feature_dict

    features = update_input_feature_dict(module.relative_position_encoding.generate_relp(features))
    return module.get_pairformer_output(features, N_cycle=2)[1:]


@some_whole_models("boltz", "openfold3", "protenix")
def test_a_training_step_with_dropout_and_checkpointing(model, model_device):
    module = copy.deepcopy(whole_model(model, model_device).module).train()
    module.use_kernels = False  # Boltz's
    if model == "protenix":
        module.configs.triangle_multiplicative = module.configs.triangle_attention = "torch"
    for each in module.modules():
        for name, value in (("activation_checkpointing", True), ("blocks_per_ckpt", 1), ("msa_max_size", 8)):
            if hasattr(each, name):
                setattr(each, name, value)
    step = {"boltz": boltz_step, "openfold3": openfold3_step, "protenix": protenix_step}[model]

    def gradients():
        features = features_for(model, model_device)
        real = features.get("token_pad_mask", features.get("token_mask"))
        module.zero_grad()
        seed()
        loss = 0
        for out in step(module, features):
            for axis in (1, 2) if real is not None else ():
                out = out[(slice(None),) * axis + (real[0].bool(),)] if out.shape[axis] == real.shape[1] else out
            loss = loss + (out * torch.randn_like(out.contiguous())).sum()
        loss.backward()
        return {name: x.grad for name, x in module.named_parameters() if x.grad is not None and x.grad.any()}

    exact = gradients()
    with installed(model):
        ours = gradients()
    assert not left_to_model()
    assert sum("tri_mul" in name for name in exact) >= 48  # the trunk's, the MSA module's and the templates'
    assert_matches(ours, exact)
