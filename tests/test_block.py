"""A block that uses all four operations, among the rest of PyTorch."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import sidelong
from sidelong import _edge_sort, _largest_logit, _linear, reference
from sidelong._cli.bench.contest import check_results
from sidelong._edge_order import LiveEdges
from support import differentiate, widen
from support.calls import library_calls

HEADS, DIM = 2, 16
CHANNELS = HEADS * DIM


def block(pair, single, projection, weight, mask, edges, operations=sidelong):
    """Updates a pair representation, mixes the points by it, then attends over their neighbours."""
    normed, pair = operations.residual_norm([pair, pair.transpose(0, 1)], [1.0, 0.5], weight=weight)
    q, k, v = (normed @ projection).unflatten(-1, (3, HEADS, DIM)).permute(2, 0, 3, 1, 4)
    update = operations.pair_attention(q, k, v, normed[..., :HEADS].permute(2, 0, 1), mask[:, None, None])
    pair = operations.residual_add([pair, update.transpose(1, 2).flatten(2)])
    weights = operations.softmax(pair[..., :HEADS].permute(2, 0, 1), causal=True, mask=mask)
    points = (weights @ single.transpose(0, 1)).transpose(0, 1)
    return operations.edge_attention(points, single, points, edges), pair


def make_case(backend, length=20, dtype=None):
    randn = partial(backend.randn, dtype=dtype)
    inputs = {
        "pair": randn(length, length, CHANNELS),
        "single": randn(length, HEADS, DIM),
        "projection": randn(CHANNELS, 3 * CHANNELS) / CHANNELS**0.5,
        "weight": 1 + randn(CHANNELS) / 8,
        "mask": backend.chance(0.9, length, length),
        "edges": sidelong.Edges.from_neighbors(torch.randint(-1, length, (length, 5), device=backend.device)),
    }
    return inputs, {"points": randn(length, HEADS, DIM), "new_pair": randn(length, length, CHANNELS)}


def assert_right(results, inputs, grads):
    """The outputs and every gradient are the float64 reference's, to the rounding of the first output's type."""
    wide = ({name: widen(x) for name, x in each.items()} for each in (inputs, grads))
    exact = differentiate(partial(block, operations=reference), *wide)
    check_results([results[name] for name in exact], list(exact.values()))


def test_compiles_once_for_all_lengths(each_device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for length, stance in ((20, "default"), (37, "fail_on_recompile")):
        case = make_case(each_device, length)
        with torch.compiler.set_stance(stance):
            results = differentiate(compiled, *case)
        assert_right(results, *case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(each_device, dtype):
    case = make_case(each_device, dtype=torch.float32)
    results = differentiate(torch.autocast(each_device.device, dtype)(block), *case)
    assert (results["points"].dtype, results["new_pair"].dtype) == (dtype, torch.float32)
    assert_right(results, *case)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(each_device, reentrant):
    inputs, grads = make_case(each_device)
    leaves = {name: inputs[name].clone().requires_grad_() for name in ("pair", "single", "projection", "weight")}
    outputs = checkpoint(block, *(inputs | leaves).values(), use_reentrant=reentrant)
    torch.autograd.backward(outputs, list(grads.values()))
    assert_right(dict(zip(grads, outputs, strict=True)) | {name: x.grad for name, x in leaves.items()}, inputs, grads)


def test_two_threads(each_device):
    cases = [make_case(each_device, length) for length in (20, 45) * 4]
    together = Barrier(2, timeout=60)

    def run(case):
        together.wait()
        return differentiate(block, *case)

    with ThreadPoolExecutor(2) as pool:
        for results, case in zip(pool.map(run, cases), cases, strict=True):
            assert_right(results, *case)


def test_side_stream(gpu):
    inputs, grads = make_case(gpu)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        differentiate(block, inputs, grads)  # loading a kernel and allocating may both wait for the device
        stream.synchronize()
        torch.cuda._sleep(500_000_000)  # a kernel on any other stream would run ahead, on the old values
        inputs["pair"].normal_()
        results = differentiate(block, inputs, grads)
    torch.cuda.synchronize()
    assert_right(results, inputs, grads)


def test_cuda_graph(gpu):
    inputs, grads = make_case(gpu)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        differentiate(block, inputs, grads)  # cuBLAS cannot start up inside a capture
    with torch.cuda.graph(graph, stream=stream):
        results = differentiate(block, inputs, grads)
    for _ in range(2):
        inputs["pair"].normal_()
        inputs["single"].normal_()
        graph.replay()
        assert_right(results, inputs, grads)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "sidelong":
            self.calls.setdefault(operator, args)
        return operator(*args, **kwargs or {})


def use_every_operator(backend):
    inputs, grads = make_case(backend, 9)
    differentiate(block, inputs, grads)
    x = inputs["single"]
    sidelong.residual_add([x.clone().requires_grad_()], [2.0]).backward(x)
    sidelong.kernel_for(sidelong.pair_attention, x[None], x[None], x[None])
    _largest_logit.largest_logit(x[None], x[None], backend.randn(1, 1, x.shape[-2], x.shape[-2]), None, None, 0.0)
    _linear.linear(*torch.randn(2, 5, 8, device=backend.device))
    sidelong.kernel_for(sidelong.softmax, x)
    sidelong.kernel_for(sidelong.residual_add, [x])
    sidelong.kernel_for(sidelong.edge_dot, x, x, inputs["edges"])
    layer = sidelong.nn.TriangleMultiplication(x.shape[-1], "incoming").to(backend.device)
    pairs = backend.randn(5, 5, x.shape[-1])
    layer(pairs).sum().backward()
    sidelong.kernel_for(sidelong.triangle_multiplication, pairs, **layer.arguments())
    index = torch.arange(9, device=backend.device)
    LiveEdges(index, index, 9, 9).refresh(index, index)
    _edge_sort.traced_order(index, index, 9, 9, False)
    positions = torch.rand(9, 3, device=backend.device)
    sidelong.nearest_neighbors(positions, 2)
    sidelong.farthest_points(positions, 2)
    sidelong.kernel_for(sidelong.nearest_neighbors, positions, 2)
    sidelong.available_kernels()
    torch.ops.sidelong._build_description()
    torch.ops.sidelong._last_refusal()


def test_opcheck_passes_for_every_operator(each_device):
    """An operator that the compiler sees gets every check. The library's own, which it never sees, get the schema's."""
    from sidelong.compat.pyg import GATConv, _one_node  # here, since it loads PyG

    with library_calls() as passes, Recorder() as recorder:
        use_every_operator(each_device)
    with library_calls(_one_node) as layer_passes:  # which a layer does not take under a dispatch mode
        x, index = torch.randn(9, 4, device=each_device.device), torch.arange(9, device=each_device.device)
        GATConv(4, 4).to(x.device)(x, torch.stack([index, index.flip(0)])).sum().backward()
    calls = recorder.calls | dict(layer_passes) | dict(passes)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("sidelong::")}
    registered -= {"sidelong::_open_record", "sidelong::_close_record"}  # no tensors, and a record closes only once
    if each_device.kernel != "sm90":
        registered -= {"sidelong::_linear", "sidelong::_linear_into"}
    assert {operator.name() for operator in calls} == registered

    for operator, arguments in calls.items():
        traced = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta)
        # Few of these have gradients.
        forward = traced and not operator.name().endswith(("_backward", "_neighbors", "_logit", "_linear"))
        leaves = tree_map_only(torch.Tensor, partial(as_leaf, differentiable=forward), arguments)
        report = torch.library.opcheck(operator, leaves, **({} if traced else {"test_utils": "test_schema"}))
        assert list(report.values()) == ["SUCCESS"] * (4 if traced else 1), operator


def as_leaf(tensor, differentiable):
    return tensor.detach().requires_grad_(differentiable and tensor.is_floating_point())
