"""The options that docs/pair_layers.md gives for each model, against the models' own layers.

Boltz's and Protenix's multiplications are in tests/compat/test_cuequivariance_layers.py.
"""

from importlib.util import find_spec

import pytest
import torch

import sidelong
from sidelong._cli.bench.model_blocks import MODELS, make_block
from support.calls import assert_near


def own_block(model, backend):
    if find_spec(MODELS[model][0]) is None:
        pytest.skip(f"{model} is not installed")
    z, mask = torch.randn(2, 14, 14, 128, device=backend.device), backend.chance(0.8, 2, 14, 14).float()
    mask[:, 3], mask[:, :, 5] = 0, 0
    return make_block(model, backend.device).module, z, mask


def affines(owner, **paths):
    modules = {name: owner.get_submodule(path) for name, path in paths.items()}
    return {name: (module.weight, module.bias) for name, module in modules.items()}


def attention_weights(layer, bias):
    projections = {"query": "q", "key": "k", "value": "v", "gate": "g", "output": "o"}
    return affines(layer, norm="layer_norm", pair_bias=bias, **{n: f"mha.linear_{x}" for n, x in projections.items()})


@pytest.fixture
def float32(each_device):
    with torch.no_grad():
        yield each_device


def test_esmfold(float32):
    block, z, mask = own_block("esmfold", float32)
    names = {"a": "a_p", "a_gate": "a_g", "b": "b_p", "b_gate": "b_g", "output": "z", "output_gate": "g"}
    paths = {name: f"linear_{x}" for name, x in names.items()} | {
        "norm_in": "layer_norm_in",
        "norm_out": "layer_norm_out",
    }
    for direction, layer in {"outgoing": block.tri_mul_out, "incoming": block.tri_mul_in}.items():
        ours = sidelong.triangle_multiplication(z, mask, direction=direction, **affines(layer, **paths))
        assert_near([ours], [layer(z, mask)])
    for node, layer in {"starting": block.tri_att_start, "ending": block.tri_att_end}.items():
        ours = sidelong.triangle_attention(z, mask, node=node, empty="mean", **attention_weights(layer, "linear"))
        assert_near([ours], [layer(z, mask)])
    weights = affines(block.mlp_pair.mlp, norm="0", hidden="1", output="3")
    assert_near([sidelong.transition(z, gate=None, **weights, residual=True)], [block.mlp_pair(z)])


def test_boltz(float32):
    block, z, mask = own_block("boltz", float32)
    weights = attention_weights(block.tri_att_end, "linear")
    ours = sidelong.triangle_attention(z, mask, node="ending", empty="mean", **weights)
    assert_near([ours], [block.tri_att_end(z, mask)])
    weights = affines(block.transition_z, norm="norm", gate="fc1", hidden="fc2", output="fc3")
    assert_near([sidelong.transition(z, **weights)], [block.transition_z(z)])
    bias = sidelong.pair_bias(z, **affines(block.attention.proj_z, norm="0", projection="1"))
    assert_near([bias], [block.attention.proj_z(z)])


def test_openfold3(float32):
    block, z, mask = own_block("openfold3", float32)
    stack = block.pair_stack
    weights = attention_weights(stack.tri_att_end, "linear_z")
    ours = sidelong.triangle_attention(z, mask, node="ending", transpose_bias=False, empty="mean", **weights)
    theirs = stack.tri_att_end(z.transpose(1, 2), mask.mT, transpose_bias=True)  # as its block calls it
    assert_near([ours], [theirs.transpose(1, 2)])
    paths = {"norm": "layer_norm", "gate": "swiglu.linear_a", "hidden": "swiglu.linear_b", "output": "linear_out"}
    assert_near(
        [sidelong.transition(z, mask, **affines(stack.pair_transition, **paths))], [stack.pair_transition(z, mask)]
    )
