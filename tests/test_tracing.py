"""Every operation under dispatch modes, compiled autograd and torch.export."""

import io
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import sidelong
from sidelong.compat import megatron, pointops
from sidelong.compat.deepspeed import attention, attention_bwd
from support.calls import ALL_CALLS, DIM, HEADS, NEIGHBORS, POINTS, Case, assert_near, library_calls, weighted_sum

# Each says whether to save an operator's results.
POLICIES = {
    "ours": lambda operator: operator.namespace == "sidelong",
    "the others": lambda operator: operator.namespace != "sidelong",
    "everything": lambda _: True,
    "nothing": lambda _: False,
}


@pytest.fixture(params=ALL_CALLS)
def case(request, each_device):
    return Case(request.param, each_device)


def selectively(policy, function, *arguments):
    def decide(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if POLICIES[policy](operator) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, decide)
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts)


def gradients(loss, tensors):
    return torch.autograd.grad(loss, list(tensors.values()))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing(case, policy):
    def loss(tensors):
        return case.loss(tensors) ** 2  # so that the recomputation needs the outputs

    tensors = case.tensors(requires_grad=True)
    with library_calls() as calls:
        found = gradients(selectively(policy, loss, tensors), tensors)
    assert calls.counts() == {"forward": 1 if policy in ("ours", "everything") else 2, "backward": 1}
    torch.testing.assert_close(found, gradients(loss(tensors), tensors), atol=0, rtol=0)


@pytest.mark.parametrize("policy", POLICIES)
def test_edges_built_inside_a_checkpoint(each_device, policy):
    case = Case("edge_attention", each_device)

    def loss(tensors):
        return weighted_sum([sidelong.edge_attention(**tensors, edges=sidelong.Edges.from_neighbors(case.index))])

    tensors = case.tensors(requires_grad=True)
    assert_near(gradients(selectively(policy, loss, tensors), tensors), case.exact_gradients(tensors))


def softmax_in_place(x):
    scores = x * 1
    return sidelong.softmax(scores, out=scores)


def add_in_place(x):
    stream = x * 1
    return sidelong.residual_add([x, stream], [0.5, 2.0], out=stream)


def softmax_with_no_gradient(x):
    return x * sidelong.softmax(x.detach(), out=torch.empty_like(x))


class Evoformer(torch.autograd.Function):
    """Uses the extension's calls as DeepSpeed does."""

    @staticmethod
    def forward(ctx, x):
        o, lse, none = torch.empty_like(x), x.new_empty(3, 2, 32, dtype=torch.float32), x.new_empty(0)
        attention(x, x, x, none, none, o, lse)
        ctx.save_for_backward(x, o, lse, none)
        return o

    @staticmethod
    def backward(ctx, go):
        x, o, lse, none = ctx.saved_tensors
        grads = [torch.empty_like(x) for _ in range(3)]
        attention_bwd(go, x, x, x, o, lse, torch.empty_like(lse), none, none, *grads, none, none)
        return sum(grads)


class MegatronSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = megatron.scaled_softmax_cuda.forward(x, 0.5)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        return megatron.scaled_softmax_cuda.backward(dy, *ctx.saved_tensors, 0.5)


def fusion_step(x):
    index = torch.arange(12, device=x.device)
    return pointops.attention_fusion_step(x[0, ..., 0].flatten(0, 1), x[0, 0], index % 3, index % 4)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    "function",
    [softmax_in_place, add_in_place, softmax_with_no_gradient, Evoformer.apply, MegatronSoftmax.apply, fusion_step],
)
def test_calls_that_write_into_a_tensor(each_device, function):
    def loss(x):
        return weighted_sum([function(x).square()])

    x = each_device.randn(1, 3, 4, 2, 8).requires_grad_()
    expected = torch.autograd.grad(loss(x), x)
    with library_calls() as calls, FlopCounterMode(display=False):
        found = torch.autograd.grad(selectively("ours", loss, x), x)
    assert calls.counts()["forward"] == 1
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("pass_with_mode", ["forward", "backward"])
def test_mode_in_one_pass_of_a_checkpoint(case, pass_with_mode):
    modes = {"forward": nullcontext(), "backward": nullcontext(), pass_with_mode: FlopCounterMode(display=False)}
    tensors = case.tensors(requires_grad=True)
    with modes["forward"]:
        loss = checkpoint(case.loss, tensors, use_reentrant=False)
    with modes["backward"]:
        assert_near(gradients(loss, tensors), case.exact_gradients(tensors))


PAIR_PRODUCT, EDGE_PRODUCT = 2 * 3 * HEADS * 5 * 6 * DIM, 2 * POINTS * NEIGHBORS * HEADS * DIM


@pytest.mark.parametrize(
    ("name", "wanted", "forward", "backward"),
    [
        ("pair_attention", "q k v", 2 * PAIR_PRODUCT, 5 * PAIR_PRODUCT),
        ("pair_attention of a batch", "v", 4 * PAIR_PRODUCT, 4 * PAIR_PRODUCT),
        ("edge_attention", "q k v", 2 * EDGE_PRODUCT, 5 * EDGE_PRODUCT),
        ("edge_gat", "target_term source_term v", EDGE_PRODUCT, 2 * EDGE_PRODUCT),
        ("edge_gatv2", "q k v weight", 2 * EDGE_PRODUCT, 6 * EDGE_PRODUCT),
        ("edge_dot", "q k", EDGE_PRODUCT, 2 * EDGE_PRODUCT),
        ("edge_sum", "weights v", EDGE_PRODUCT, 2 * EDGE_PRODUCT),
        ("edge_softmax", "logits", 0, 0),
    ],
)
def test_flops(each_device, name, wanted, forward, backward):
    case = Case(name, each_device)
    tensors = {name: x.requires_grad_(name in wanted.split()) for name, x in case.tensors().items()}
    with FlopCounterMode(display=False) as counter:
        loss = case.loss(tensors)
        assert counter.get_total_flops() == forward
        loss.backward()
    assert counter.get_total_flops() == forward + backward


def test_import_is_light_and_a_later_counter_still_counts():
    program = """
import sys, torch, sidelong
assert not {"torch._dynamo", "torch.utils.flop_counter", "triton"} & set(sys.modules)
from torch.utils.flop_counter import FlopCounterMode
q = torch.ones(1, 1, 3, 8)
with FlopCounterMode(display=False) as counter:
    sidelong.pair_attention(q, q, q)
with FlopCounterMode(display=False) as plain:
    sidelong.reference.pair_attention(q, q, q)
assert counter.get_total_flops() == plain.get_total_flops() > 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_compiled_autograd(case):
    torch.compiler.reset()
    tensors = case.tensors(requires_grad=True)
    loss = case.loss(tensors)
    with torch._dynamo.compiled_autograd._enable(torch.compile(fullgraph=True, backend="aot_eager")):
        loss.backward()
    assert_near([x.grad for x in tensors.values()], case.exact_gradients(tensors))


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    torch.compiler.reset()
    loaded = saved_and_loaded(torch.export.export(Layer(case.ours), (case.tensors(),), strict=strict))
    tensors = case.tensors(requires_grad=True)
    assert_near(loaded(tensors), case.exact(tensors))
    assert_near(gradients(weighted_sum(loaded(tensors)), tensors), case.exact_gradients(tensors))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(loaded, (tensors,), (tensors,))


def test_export_with_any_length(each_device):
    def layer(x, ops=sidelong):
        normed, _ = ops.residual_norm([x, ops.softmax(x, causal=True)], weight=x[0, 0, 0])
        return ops.pair_attention(normed, x, x, x[0] @ x[0].mT / 8)

    shapes = ({2: torch.export.Dim("length")},)
    program = torch.export.export(Layer(layer), (each_device.randn(3, 2, 5, 8),), dynamic_shapes=shapes)
    x = each_device.randn(3, 2, 11, 8)
    assert_near([saved_and_loaded(program.run_decompositions())(x)], [layer(x.double(), sidelong.reference)])
