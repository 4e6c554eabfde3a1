"""The operations over edges among the rest of PyTorch, and under bad input."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sidelong
from sidelong import Edges
from sidelong._edges import prepare
from support import assert_same_bits
from support.edges import OPERATIONS, PIECE, check, make_inputs, random_edges, run


def some_inputs(backend, operation="edge_attention", count=100, points=20):
    return make_inputs(backend, operation, random_edges(backend.device, count, points, points + 3, 0.1, 2 * PIECE))


def all_seven(q, k, v, edges, edge_bias, edge_key, edge_value, keep):
    logits = sidelong.edge_dot(q, k, edges) + edge_bias
    steps = sidelong.edge_sum(sidelong.edge_softmax(logits, edges), v, edges, edge_value)
    fused = sidelong.edge_softmax_sum(logits, v, edges, keep=keep)
    fused = fused + sidelong.edge_gat(q[..., 0], k[..., 0], v, edges, edge_term=edge_bias)
    fused = fused + sidelong.edge_gatv2(q, k, v, q[0], edges, edge_key=edge_key)
    return steps + fused + sidelong.edge_attention(q, k, k, edges, edge_key=edge_key)


def test_compiles_for_graphs_of_any_size(each_device):
    torch.compiler.reset()
    compiled = torch.compile(all_seven, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, points, stance in ((100, 20, "default"), (900, 41, "fail_on_recompile")):
        inputs = some_inputs(each_device, count=count, points=points)
        with torch.compiler.set_stance(stance):
            found, _ = run("edge_attention", inputs, function=compiled)
        assert_same_bits(found, run("edge_attention", inputs, function=all_seven)[0])


def test_compiles_with_inductor_around_a_sort(each_device):
    def sort_and_attend(edges, **inputs):
        return sidelong.edge_attention(**inputs, edges=Edges(edges.target, edges.source))

    torch.compiler.reset()
    check("edge_attention", some_inputs(each_device), function=torch.compile(sort_and_attend))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_opcheck(each_device, operation):
    inputs = some_inputs(each_device, operation)
    edges = inputs.pop("edges")
    tensors = {name: x.requires_grad_(name != "keep") for name, x in inputs.items()}
    tensors, options = prepare(operation, edges, tensors, {})
    report = torch.library.opcheck(torch.ops.sidelong._edge_operation, (*tensors, *options))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_kernel_is_reported(edge_backend, operation):
    inputs = some_inputs(edge_backend, operation)
    assert sidelong.kernel_for(getattr(sidelong, operation), **inputs) == edge_backend.kernel


def test_autocast_casts_features_alone(each_device):
    inputs = {name: x.float() if name != "edges" else x for name, x in some_inputs(each_device).items()}
    with torch.autocast(each_device.device, torch.bfloat16):
        out = sidelong.edge_attention(**inputs)
        assert sidelong.edge_softmax(inputs["edge_bias"], inputs["edges"]).dtype == torch.float32
    cast = {name: inputs[name].bfloat16() for name in ("q", "k", "v", "edge_key", "edge_value")}
    assert torch.equal(out, sidelong.edge_attention(**inputs | cast))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_retain_graph(each_device, reentrant):
    inputs = some_inputs(each_device)
    expected, grad = run("edge_attention", inputs, wanted=["q"])
    q = inputs.pop("q").requires_grad_()
    out = checkpoint(lambda x: sidelong.edge_attention(x, **inputs), q, use_reentrant=reentrant)
    out.backward(grad, retain_graph=True)
    out.backward(grad)
    assert torch.equal(q.grad, 2 * expected["q"])


def test_nothing_is_overwritten_and_keep_has_no_gradient(each_device):
    inputs = some_inputs(each_device)
    inputs["keep"] = inputs["keep"].float().requires_grad_()
    before = {name: x.clone() for name, x in inputs.items() if name != "edges"}
    run("edge_attention", inputs)
    assert_same_bits(before, {name: inputs[name] for name in before})
    assert not sidelong.edge_attention(**inputs).requires_grad


def test_cuda_graph(gpu):
    inputs = some_inputs(gpu)
    _, grad = run("edge_attention", inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, _ = run("edge_attention", inputs, grad, function=all_seven)
    inputs["q"].normal_()
    graph.replay()
    assert_same_bits(results, run("edge_attention", inputs, grad, function=all_seven)[0])


def test_edges_on_another_device(gpu):
    inputs = some_inputs(gpu)
    with pytest.raises(ValueError, match="edge_attention: edges must be on cuda:0, got cpu"):
        sidelong.edge_attention(**inputs | {"edges": inputs["edges"].to("cpu")})


@pytest.mark.parametrize(
    ("operation", "name", "change", "message"),
    [
        (
            "edge_attention",
            "q",
            lambda x: x[:3],
            "q must have shape [targets, heads, dim] with 4 targets, got [3, 2, 8]",
        ),
        ("edge_attention", "q", lambda x: x.double(), "q must be float16, bfloat16 or float32, got float64"),
        ("edge_attention", "k", lambda x: x[0], "k must have shape [sources, heads, dim] with 5 sources, got [2, 8]"),
        (
            "edge_attention",
            "v",
            lambda x: x[..., :4],
            "v must have shape [sources, heads, dim] = [5, 2, 8], got [5, 2, 4]",
        ),
        ("edge_attention", "v", lambda x: x.half(), "got float16"),
        ("edge_attention", "v", lambda x: x.to("meta"), "v must be on"),
        ("edge_attention", "edge_key", lambda x: x[1:], "edge_key must have shape [6, heads, dim], got [5, 2, 8]"),
        (
            "edge_attention",
            "edge_bias",
            lambda x: x.repeat(1, 2),
            "edge_bias must have shape [edges, heads] = [6, 2], got [6, 4]",
        ),
        ("edge_attention", "keep", lambda x: x.long(), "keep must be bool, float16, bfloat16 or float32, got int64"),
        ("edge_attention", "scale", lambda _: float("nan"), "scale must be a finite float32 number, got nan"),
        ("edge_attention", "edges", lambda x: x.target, "edges must be a sidelong.Edges, got Tensor"),
        (
            "edge_attention",
            "edges",
            lambda x: Edges(x.target + 9, x.source),
            "q must have shape [targets, heads, dim] = [",
        ),
        ("edge_gat", "target_term", lambda x: x[:3], "target_term must have shape [targets, heads] with 4 targets"),
        ("edge_gat", "source_term", lambda x: x[:, :1], "source_term must have shape [sources, heads] = [5, 2]"),
        ("edge_gat", "source_term", lambda x: x.long(), "source_term must be float32, got int64"),
        ("edge_gat", "edge_term", lambda x: x[1:], "edge_term must have shape [6, heads], got [5, 2]"),
        ("edge_gat", "negative_slope", lambda _: float("inf"), "negative_slope must be a finite float32 number"),
        ("edge_gatv2", "negative_slope", lambda _: "0.2", "negative_slope must be a number, got str"),
        ("edge_gatv2", "weight", lambda x: x[0], "weight must have shape [heads, dim] = [2, 8], got [8]"),
        ("edge_gatv2", "weight", lambda _: None, "weight must be a tensor, got NoneType"),
        ("edge_dot", "weight", lambda x: x[:3], "weight must have shape [dim] = [8], got [3]"),
        ("edge_dot", "q", lambda x: x.repeat(1, 1, 200), "q must have a head size from 1 to 1024, got 1600"),
        ("edge_softmax", "logits", lambda x: x[..., None], "logits must have shape [6, heads], got [6, 2, 1]"),
        ("edge_softmax", "logits", lambda x: x > 0, "logits must be float16, bfloat16 or float32, got bool"),
        ("edge_sum", "weights", lambda _: None, "weights must be a tensor, got NoneType"),
        (
            "edge_sum",
            "edges",
            lambda x: Edges(x.target + 9, x.source),
            "edges must have a num_targets when there are more",
        ),
    ],
)
def test_bad_input(each_device, operation, name, change, message):
    inputs = make_inputs(each_device, operation, random_edges(each_device.device, 6, 4, 5), 2, 8)
    with pytest.raises((ValueError, TypeError), match=f"^{operation}: .*" + re.escape(message)):
        getattr(sidelong, operation)(**inputs | {name: change(inputs.get(name))})
