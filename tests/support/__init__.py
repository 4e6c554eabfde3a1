"""What the tests of every operation share: backends, layouts and the accuracy rules of docs/accuracy.md."""

import math
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Backend:
    device: str
    kernel: str
    dtype: torch.dtype

    @property
    def is_planned(self):
        """A GPU's family on the CPU; see reaches.py."""
        return self.device == "cpu" and self.kernel.startswith("sm")

    @property
    def layer_width(self):
        """For a test of the pair layers that is not about widths: one that a GPU is tuned for, or a quick one."""
        return 64 if self.device == "cuda" else 16

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)

    def chance(self, probability, *shape):
        return torch.rand(shape, device=self.device) < probability


@contextmanager
def cpu_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def relay(tensor, order=None, offset=0, pad=0, step=1):
    """The same values in other memory, surrounded by NaN.

    `order` lists the axes from the outermost in; the innermost has `step` between elements and `pad` after.
    """
    order = list(range(tensor.dim())) if order is None else list(order)
    shape = [tensor.shape[axis] for axis in order]
    wide = [*shape[:-1], shape[-1] * step + pad]
    filler = True if tensor.dtype == torch.bool else torch.nan
    storage = tensor.new_full((offset + torch.Size(wide).numel(),), filler)
    view = storage[offset:].view(wide)[..., : shape[-1] * step : step]
    return view.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


def is_floating(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def widen(value):
    return value.double() if is_floating(value) else value


def differentiate(function, inputs, grads, wanted=None):
    """The outputs named in `grads`, and the gradients of the `wanted` inputs (by default, all that can have one)."""
    if wanted is None:
        wanted = [name for name, x in inputs.items() if is_floating(x)]
    leaves = {name: inputs[name].detach().requires_grad_() for name in wanted}
    outputs = function(**{**inputs, **leaves})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {name: output.detach() for name, output in zip(grads, outputs, strict=True)}
    pairs = [(y, grad) for y, grad in zip(outputs, grads.values(), strict=True) if y.requires_grad]
    if leaves:
        found = torch.autograd.grad([y for y, _ in pairs], list(leaves.values()), [grad for _, grad in pairs])
        results.update(zip(leaves, found, strict=True))
    return results


def with_float32(function, *names):
    """`function` with the named inputs raised to float32 on the way in. Their gradients keep the inputs' types."""

    def raised(**inputs):
        return function(**inputs | {name: x.float() for name in names if is_floating(x := inputs.get(name))})

    return raised


# Below this many elements, the ratio of two L2 errors is too noisy to hold to a factor of two.
FEWEST_FOR_L2 = 256
# Fewer are often sums of thousands of terms, as a mask's gradient is, and the allowance for cancellation then exceeds
# them. So where plain's relative L2 error is below the first of these, ours must be below the second.
RIGHT, ROUGHLY_RIGHT = 1 / 32, 1 / 4
# A result has cancelled if it is no larger than this many times the allowance for cancellation.
CANCELLED = 16


def allowed_l2_error(plain_error, exact):
    """Relative, on ordinary inputs."""
    count, relative = exact.count_nonzero(), plain_error.norm() / exact.norm()
    if count >= FEWEST_FOR_L2:
        return max(2 * relative, 2e-6)
    return ROUGHLY_RIGHT if count >= 3 and relative < RIGHT else math.inf


def assert_accurate(name, ours, plain, exact, magnitude, dtype, ordinary, may_vanish=False):
    """Holds `ours` to the rules, and fails if zeros would meet them too.

    `may_vanish` lets such a comparison through, but only if the exact result is zero or has cancelled.
    """
    assert ours.shape == exact.shape, name
    assert ours.dtype == plain.dtype, name
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite].double(), exact[~finite], equal_nan=True, msg=f"{name}: not finite")
    if not finite.any():
        return
    exact = exact[finite]
    plain_error = (plain[finite].double() - exact).nan_to_num(0, 0, 0)
    cancellation = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1) * magnitude[finite].max()
    allowed = 2 * plain_error.abs().max() + cancellation
    allowed_l2 = allowed_l2_error(plain_error, exact) if ordinary else math.inf

    error = ours[finite].double() - exact
    assert error.abs().max() <= allowed, f"{name}: largest error {error.abs().max():.3g}, allowed {allowed:.3g}"
    if allowed_l2 < math.inf:
        relative = error.norm() / exact.norm()
        assert relative <= allowed_l2, f"{name}: relative L2 error {relative:.3g}, allowed {allowed_l2:.3g}"

    largest = exact.abs().max()
    if largest <= allowed and allowed_l2 >= 1:
        no_test = f"{name}: zeros would pass, since the largest element is {largest:.3g} and {allowed:.3g} is allowed"
        vanishes = largest <= CANCELLED * cancellation + torch.finfo(dtype).smallest_normal
        assert vanishes, f"{no_test}. Plain PyTorch is itself wrong on these inputs"
        assert may_vanish, f"{no_test}. Change the inputs, or name it in may_vanish and say why it is zero or cancels"


COMPARES = True  # but on a planned backend


def compare_with(reference, magnitudes, ours, inputs, grads, ordinary, may_vanish=(), float32_logits=None):
    """Holds `differentiate`'s results to the rules. `magnitudes` gives, by name, the size of each one's terms.

    `float32_logits` is the reference with its logits kept in float32. It is `plain` for inputs that are not ordinary,
    where rounding the logits to 16 bits can change the weights altogether.
    """
    if not COMPARES:
        return
    wanted = [name for name in ours if name not in grads]
    wide_inputs = {name: widen(x) for name, x in inputs.items()}
    wide_grads = {name: widen(x) for name, x in grads.items()}
    plain = differentiate(reference if ordinary else float32_logits or reference, inputs, grads, wanted)
    exact = differentiate(reference, wide_inputs, wide_grads, wanted)
    sizes = magnitudes(wide_inputs, wide_grads)
    # The type is that of the least precise tensor that the call rounds to.
    dtype = max((x.dtype for x in grads.values()), key=lambda each: torch.finfo(each).eps)
    for name in ours:
        rounding = max(dtype, ours[name].dtype, key=lambda each: torch.finfo(each).eps)
        assert_accurate(name, ours[name], plain[name], exact[name], sizes[name], rounding, ordinary, name in may_vanish)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
