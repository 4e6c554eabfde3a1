"""cuEquivariance's two layer calls, and the models that import them."""

import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.nn.functional import layer_norm, linear, rms_norm

import sidelong
from sidelong.compat.cuequivariance import attention_pair_bias, triangle_multiplicative_update
from support import differentiate, widen
from support.calls import assert_near
from support.layers import make_inputs, run


def their_arguments(x):
    fused = {"p_in": ("a", "b"), "g_in": ("a_gate", "b_gate"), "p_out": ("output",), "g_out": ("output_gate",)}
    fused |= {"norm_in": ("norm_in",), "norm_out": ("norm_out",)}
    return {
        f"{theirs}_{part}": torch.cat([x[name + suffix] for name in ours])
        for theirs, ours in fused.items()
        for part, suffix in (("weight", ""), ("bias", ".bias"))
        if ours[0] + suffix in x
    }


@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_multiplication(each_device, direction, biases):
    inputs = make_inputs(each_device, direction, biases=biases, hidden=24)
    mask, grads = inputs.pop("mask")[0].float(), {"out": each_device.randn(*inputs["z"].shape)}

    def drop_in(z, **weights):
        return triangle_multiplicative_update(z, direction, mask, **their_arguments(weights), eps=0.01)

    exact = partial(run, sidelong.reference, direction, mask=mask, eps=0.01)
    wide = differentiate(exact, {name: widen(x) for name, x in inputs.items()}, {"out": grads["out"].double()})
    assert_near(differentiate(drop_in, inputs, grads).values(), wide.values())


def test_multiplication_in_bfloat16_by_request(each_device):
    inputs = make_inputs(each_device, "outgoing", z_type=torch.float32)
    out = triangle_multiplicative_update(inputs["z"], **their_arguments(inputs), precision="bfloat16")
    assert torch.equal(out, run(sidelong, "outgoing", **inputs | {"z": inputs["z"].bfloat16(), "mask": None}))


def test_multiplication_errors(each_device):
    inputs = make_inputs(each_device, "outgoing")
    with pytest.raises(TypeError, match="p_in_weight must be a tensor, got NoneType"):
        triangle_multiplicative_update(inputs["z"])
    with pytest.raises(ValueError, match=r"g_in_weight must have 2 \* hidden rows, got shape \[15, 16\]"):
        triangle_multiplicative_update(inputs["z"], **their_arguments(inputs) | {"g_in_weight": inputs["a"][1:]})


def formula(single_repr, pair_repr, mask, num_heads, norm_kind="layer_norm", attn_scale=None, **w):
    """As cuEquivariance's manual defines it."""

    def norm(x, name):
        weight, bias = w.get(f"w_ln_{name}"), w.get(f"b_ln_{name}")
        if name in "qk" and weight is None and bias is None:
            return x
        return (
            rms_norm(x, x.shape[-1:], weight, 1e-5)
            if norm_kind == "rms_norm"
            else layer_norm(x, x.shape[-1:], weight, bias)
        )

    def project(x, name):
        return linear(x, w[f"w_proj_{name}"], w.get(f"b_proj_{name}"))

    x = norm(single_repr, "a")
    q, k, v = norm(project(x, "q"), "q"), norm(project(x, "k"), "k"), project(x, "v")
    q, k, v = (each.unflatten(-1, (num_heads, -1)).transpose(1, 2) for each in (q, k, v))
    bias = project(norm(pair_repr, "z"), "z").movedim(-1, 1)
    logits = q @ k.mT * (attn_scale or q.shape[-1] ** -0.5) + bias.repeat_interleave(len(x) // len(bias), 0)
    if mask is not None:
        logits = logits - 1e6 * (1 - mask.to(x.dtype)).repeat_interleave(len(x) // len(mask), 0)[:, None, None]
    return project((logits.softmax(-1) @ v).transpose(1, 2).flatten(2) * project(x, "g").sigmoid(), "o"), bias


def bias_inputs(backend, *extras):
    shapes = {"w_ln_a": [20], "b_proj_q": [24], "w_proj_o": [20, 24], "w_proj_z": [3, 16]}
    shapes |= {f"w_proj_{name}": [24, 20] for name in "qkvg"}
    shapes |= {name: [{"a": 20, "o": 20, "z": 3 if "proj" in name else 16}.get(name[-1], 24)] for name in extras}
    weights = {name: backend.randn(*shape) * (0.25 if len(shape) == 2 else 1) for name, shape in shapes.items()}
    return {
        "single_repr": backend.randn(6, 13, 20),
        "pair_repr": backend.randn(2, 13, 13, 16),
        "b_ln_a": None,
        **weights,
    }


@pytest.mark.parametrize("mask_rows", [None, 2, 6])
@pytest.mark.parametrize(
    ("extras", "options"),
    [
        ("", {}),
        ("b_ln_a w_ln_z b_ln_z b_proj_z b_proj_o b_proj_k b_proj_v b_proj_g w_ln_q b_ln_k", {"attn_scale": 0.2}),
        ("w_ln_z w_ln_q w_ln_k", {"norm_kind": "rms_norm", "attn_scale": 0.2}),
    ],
)
def test_attention_pair_bias(each_device, extras, options, mask_rows):
    inputs = bias_inputs(each_device, *extras.split())
    mask = None if mask_rows is None else each_device.chance(0.8, mask_rows, 13).float()
    options = {**options, "mask": mask, "num_heads": 3}
    grads = {"out": each_device.randn(6, 13, 20), "bias": each_device.randn(2, 3, 13, 13)}
    wanted = [name for name, x in inputs.items() if x is not None and name != "b_ln_k"]  # whose gradient cancels
    found = differentiate(partial(attention_pair_bias, **options, return_z_proj=True), inputs, grads, wanted)
    wide_inputs, wide_grads = ({name: widen(x) for name, x in each.items()} for each in (inputs, grads))
    assert_near(found.values(), differentiate(partial(formula, **options), wide_inputs, wide_grads, wanted).values())

    cached = inputs | {"pair_repr": found["bias"], "w_proj_z": None}
    out, nothing = attention_pair_bias(**cached, **options, is_cached_z_proj=True)
    assert nothing is None
    assert torch.equal(out, found["out"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"single_repr": torch.ones(5, 13, 20)}, r"single_repr must have shape \[2 \* M, 13, D\], got \[5, 13, 20\]"),
        ({"mask": torch.ones(4, 13)}, r"mask must have shape \[2, 13\] or \[6, 13\], got \[4, 13\]"),
        ({"num_heads": 5}, "num_heads must divide w_proj_q's 24 rows, got 5"),
        ({"norm_kind": "rms"}, "norm_kind must be 'layer_norm' or 'rms_norm', got 'rms'"),
        ({"norm_kind": "rms_norm", "b_ln_z": torch.ones(16)}, "the norms' biases must be None"),
    ],
)
def test_attention_pair_bias_errors(each_device, changes, message):
    with pytest.raises(ValueError, match=f"^attention_pair_bias: {message}"):
        attention_pair_bias(**bias_inputs(each_device) | {"mask": None, "num_heads": 3} | changes)


# The option with which each model's own block calls cuEquivariance.
KERNEL_OPTIONS = {
    "boltz": {"use_kernels": True},
    "openfold3": {"use_cueq_triangle_kernels": True},
    "protenix": {"triangle_multiplicative": "cuequivariance", "triangle_attention": "cuequivariance"},
}


@pytest.mark.skipif(find_spec("cuequivariance_torch") is not None, reason="the real package is installed")
@pytest.mark.parametrize("model", KERNEL_OPTIONS)
def test_models_find_the_calls_after_install(model):
    if find_spec(model) is None:
        pytest.skip(f"{model} is not installed")
    program = f"""
import torch, sidelong
from sidelong.compat import cuequivariance
from sidelong._cli.bench.contest import check_results
from sidelong._cli.bench.model_blocks import make_block

assert cuequivariance.install() and cuequivariance.install()
if {model == "openfold3"}:  # which imports the calls only if it sees a GPU
    from openfold3.core.kernels import cueq_utils
    cueq_utils.is_cuequivariance_available = cueq_utils.is_cuequivariance_installed
block = make_block({model!r}, "cpu")
states = [x.requires_grad_() for x in block.make_states(1, 20, "cpu")]
mask = torch.ones(1, 20)

def both(**options):
    outputs = block.run(*states, mask, **options)
    grads = torch.autograd.grad(outputs, [*states, *block.module.parameters()], [x.detach() for x in outputs])
    return [*outputs, *grads[:2], torch.cat([x.flatten() for x in grads[2:]])]

with sidelong.record_kernels() as kernels:
    found = both(**{KERNEL_OPTIONS[model]})
assert kernels.count("normalize_planes_backward") >= 2 and sum("pair_" in name for name in kernels) >= 4, kernels
check_results(found, both())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_install_leaves_the_real_package_alone(tmp_path):
    (tmp_path / "cuequivariance_torch.py").write_text("real = True")
    program = """
from sidelong.compat.cuequivariance import install
assert not install()
from cuequivariance_torch import real
assert not install()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
