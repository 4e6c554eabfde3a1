"""A bias that is expanded over rows has the unexpanded one's gradient, even where a row's share of it underflows."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import sidelong
from sidelong.compat.cuequivariance import triangle_attention

ROWS, LENGTH = 384, 32
SCORES = (ROWS, 1, LENGTH, LENGTH)


class Problem:
    def __init__(self, device, dtype=torch.float16):
        self.q, self.k, self.v, grad = torch.randn(4, ROWS, 1, LENGTH, 8, device=device).to(dtype)
        self.grad = grad * 1e-5
        self.bias = torch.randn(1, 1, LENGTH, LENGTH, device=device).to(dtype).requires_grad_()
        (self.expected,) = torch.autograd.grad(self.attend(self.bias), self.bias, self.grad)

    def attend(self, bias):
        return sidelong.pair_attention(self.q, self.k, self.v, bias)

    def assert_right(self, grad, times=1):
        """Shares alone are 20% off in float16, and 0.2% in bfloat16."""
        expected = self.expected.double() * times
        assert (grad.double() - expected).norm() / expected.norm() < 5e-4


@pytest.fixture
def problem(each_device):
    return Problem(each_device.device)


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        sizes = [x.untyped_storage().nbytes() // x.element_size() for x in tree_leaves(results) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return results


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "expand",
    [
        lambda bias: bias.expand(SCORES),
        lambda bias: (bias * 1)[0, 0].expand(SCORES),
        lambda bias: bias.mT.expand(SCORES).mT,
        lambda bias: bias[0].expand(ROWS, -1, -1).unsqueeze(1),
    ],
)
def test_gradient_needs_no_tensor_of_scores(each_device, dtype, expand):
    problem = Problem(each_device.device, dtype)
    with LargestAllocation() as largest:
        (grad,) = torch.autograd.grad(problem.attend(expand(problem.bias)), problem.bias, problem.grad)
    problem.assert_right(grad)
    assert largest.elements < torch.Size(SCORES).numel()


def test_two_calls_and_repeated_backward_passes(problem):
    expanded = problem.bias.expand(SCORES)
    out = problem.attend(expanded) + problem.attend(expanded)
    (shares,) = torch.autograd.grad(out, expanded, problem.grad, retain_graph=True)
    assert shares.shape == SCORES
    for _ in range(2):
        problem.assert_right(torch.autograd.grad(out, problem.bias, problem.grad, retain_graph=True)[0], times=2)


def test_leaf_of_the_expanded_shape(problem):
    leaf = problem.bias.detach().expand(SCORES).requires_grad_()
    problem.attend(leaf).backward(problem.grad)
    problem.assert_right(leaf.grad.double().sum(0, keepdim=True))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_function_on_either_side_of_the_expand_is_obeyed(problem):
    for bias in (Reverse.apply(problem.bias).expand(SCORES), Reverse.apply(problem.bias.expand(SCORES))):
        problem.assert_right(torch.autograd.grad(problem.attend(bias), problem.bias, problem.grad)[0], times=-1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda attend: partial(checkpoint, attend, use_reentrant=True),
        lambda attend: partial(checkpoint, attend, use_reentrant=False),
        partial(torch.compile, fullgraph=True, backend="aot_eager"),
    ],
    ids=["reentrant", "not reentrant", "compiled"],
)
def test_expanded_outside_a_region(problem, wrap):
    torch.compiler.reset()
    wrap(problem.attend)(problem.bias.expand(SCORES)).backward(problem.grad)
    problem.assert_right(problem.bias.grad)


def test_compiled_autograd(problem):
    torch.compiler.reset()
    out = problem.attend(problem.bias.expand(SCORES))
    with torch._dynamo.compiled_autograd._enable(torch.compile(fullgraph=True, backend="aot_eager")):
        out.backward(problem.grad)
    problem.assert_right(problem.bias.grad)


def test_transforms(problem):
    def attend(bias):
        return problem.attend(bias.expand(SCORES))

    def gradient(bias):
        return torch.func.vjp(attend, bias)[1](problem.grad)[0]

    problem.assert_right(gradient(problem.bias.detach()))
    for grad in torch.vmap(gradient)(torch.stack([problem.bias.detach()] * 2)):
        problem.assert_right(grad)
    torch.vmap(attend)(problem.bias[None]).backward(problem.grad[None])
    problem.assert_right(problem.bias.grad)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(attend, (problem.bias,), (problem.bias,))


def test_drop_in_that_casts_the_bias(problem):
    q, k, v, bias = problem.q.bfloat16(), problem.k.bfloat16(), problem.v.bfloat16(), problem.bias
    assert torch.equal(triangle_attention(q, k, v, bias.expand(SCORES)), triangle_attention(q, k, v, bias))
