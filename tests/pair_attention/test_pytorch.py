"""Pair attention among the rest of PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sidelong
from sidelong._pair_attention_autograd import Form, Options
from support import assert_same_bits, cpu_threads, differentiate
from support.pair_attention import check, make_inputs, random_grads

NAMES = ["q", "k", "v", "pair_bias", "key_mask", "gate"]


def full_inputs(backend, **sizes):
    return make_inputs(backend, mask="float", gate=True, **sizes)


@pytest.mark.parametrize("name", NAMES)
def test_only_one_input_requires_a_gradient(backend, name):
    check(full_inputs(backend), wanted=[name])


def test_gradient_of_lse_alone(each_device):
    inputs = make_inputs(each_device, mask=None)
    bias = inputs["pair_bias"].requires_grad_()
    sidelong.pair_attention(**inputs, return_lse=True)[1].sum().backward()
    total_weight = bias.grad.float().sum(-1)
    torch.testing.assert_close(total_weight, torch.full_like(total_weight, 3), rtol=0.01, atol=0)  # 3 rows


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("bias_shape", [(2, 1, 2, 150, 150), (1, 1, 2, 150, 150), (2, 1, 1, 150, 150), (150, 150)])
def test_deterministic_gradients_repeat(each_device, bias_shape):
    inputs = full_inputs(each_device, batch=(2,), rows=90, queries=150, dim=16)
    inputs["pair_bias"] = each_device.randn(*bias_shape, dtype=torch.float32)
    grads = random_grads(inputs)
    first = check(inputs, grads)
    for _ in range(3):
        assert_same_bits(differentiate(sidelong.pair_attention, inputs, grads), first)


def test_forward_repeats(backend):
    inputs = full_inputs(backend, rows=40, queries=150)
    first = sidelong.pair_attention(**inputs)
    assert all(torch.equal(sidelong.pair_attention(**inputs), first) for _ in range(3))


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_cpu_threads(each_device, threads):
    with cpu_threads(threads):
        check(full_inputs(each_device, rows=4, heads=2))
        check(full_inputs(each_device, rows=1, heads=1, queries=200))


def test_compiles_once_for_all_lengths(each_device):
    torch.compiler.reset()
    compiled = torch.compile(sidelong.pair_attention, fullgraph=True, dynamic=True)
    check(full_inputs(each_device, queries=40, keys=50) | {"return_lse": True}, function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(full_inputs(each_device, queries=77, keys=90) | {"return_lse": True}, function=compiled)


def test_compiles_with_shared_tensors_expanded_bias_and_batch_axes(each_device):
    def layer(q, k, pair_bias):
        return sidelong.pair_attention(q, k, k, pair_bias.expand(-1, -1, 3, -1, -1, -1), scale=0.3)

    torch.compiler.reset()
    inputs = make_inputs(each_device, batch=(2, 2), queries=20, mask=None)
    del inputs["v"]
    grads = random_grads(inputs)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(differentiate(compiled, inputs, grads), differentiate(layer, inputs, grads))


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(each_device, return_lse):
    inputs = full_inputs(each_device, queries=20)
    inputs["pair_bias"] = inputs["pair_bias"][0, 0]
    tensors = [inputs[name].requires_grad_() for name in NAMES]
    report = torch.library.opcheck(
        torch.ops.sidelong._pair_attention, (*tensors, *Options(None, False, ""), *Form(return_lse))
    )
    assert set(report.values()) == {"SUCCESS"}


def test_meta_tensors(each_device):
    inputs = {name: x.to("meta") for name, x in full_inputs(each_device).items()}
    results = differentiate(sidelong.pair_attention, inputs, random_grads(inputs))
    assert all(results[name].shape == x.shape and results[name].is_meta for name, x in inputs.items())


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(each_device, reentrant):
    inputs = full_inputs(each_device)
    grads = random_grads(inputs)
    leaves = {name: inputs[name].clone().requires_grad_() for name in NAMES}
    out = checkpoint(lambda *x: sidelong.pair_attention(*x[:5], gate=x[5]), *leaves.values(), use_reentrant=reentrant)
    out.backward(grads["out"])
    results = {"out": out.detach()} | {name: x.grad for name, x in leaves.items()}
    assert_same_bits(results, differentiate(sidelong.pair_attention, inputs, grads))


def test_inference_mode(each_device):
    inputs = full_inputs(each_device)
    with torch.inference_mode():
        out = sidelong.pair_attention(**{name: x.clone() for name, x in inputs.items()})
    assert torch.equal(out, check(inputs)["out"])


def test_retain_graph(each_device):
    inputs = full_inputs(each_device)
    q = inputs["q"].requires_grad_()
    loss = sidelong.pair_attention(**inputs).sum()
    assert torch.equal(torch.autograd.grad(loss, q, retain_graph=True)[0], torch.autograd.grad(loss, q)[0])


def test_second_derivative_raises(each_device):
    inputs = full_inputs(each_device)
    q = inputs["q"].requires_grad_()
    (grad,) = torch.autograd.grad(sidelong.pair_attention(**inputs).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (grad.square().sum() + q.sum()).backward()


def test_autocast_casts_features_and_leaves_biases(each_device):
    inputs = {name: x.float() for name, x in full_inputs(each_device).items()}
    inputs["pair_bias"] = each_device.randn(1, 1, 2, 70, 70, dtype=torch.float32)
    with torch.autocast(each_device.device, torch.bfloat16):
        out = sidelong.pair_attention(**inputs)
    by_hand = inputs | {name: inputs[name].bfloat16() for name in ("q", "k", "v", "gate")}
    assert torch.equal(out, sidelong.pair_attention(**by_hand))


@pytest.mark.usefixtures("deterministic")
def test_calls_from_several_threads(each_device):
    cases = [full_inputs(each_device, queries=length) for length in (30, 70, 100, 140)] * 4
    cases = [(inputs, random_grads(inputs)) for inputs in cases]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: differentiate(sidelong.pair_attention, *case), cases))
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, differentiate(sidelong.pair_attention, *case))


def test_side_stream(gpu):
    inputs = full_inputs(gpu)
    expected = sidelong.pair_attention(**inputs)
    late = torch.zeros_like(inputs["v"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
        out = sidelong.pair_attention(**inputs | {"v": late.copy_(inputs["v"])})
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.usefixtures("deterministic")
def test_cuda_graph(gpu):
    inputs = full_inputs(gpu) | {"empty": "mean"}
    grads = random_grads(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(sidelong.pair_attention, inputs, grads)
    for _ in range(2):
        inputs["q"].normal_()
        graph.replay()
        assert_same_bits(results, differentiate(sidelong.pair_attention, inputs, grads))


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("rows", [1, 3])
def test_autocast_takes_a_bias_of_the_other_16_bit_type(each_device, dtype, other, rows):
    inputs = {name: x.float() for name, x in make_inputs(each_device, mask="float").items()}
    bias = inputs.pop("pair_bias").to(other).requires_grad_()
    with torch.autocast(each_device.device, dtype):
        out = sidelong.pair_attention(**inputs, pair_bias=bias.expand(-1, rows, -1, -1, -1))
    by_hand = sidelong.pair_attention(
        **inputs | {name: inputs[name].to(dtype) for name in "qkv"}, pair_bias=bias.float()
    )
    assert torch.equal(out, by_hand)
    torch.testing.assert_close(*(torch.autograd.grad(y, bias, by_hand.detach()) for y in (out, by_hand)))
