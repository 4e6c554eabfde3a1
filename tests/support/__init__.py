"""What the tests of every operation share: backends, layouts and the accuracy rules of docs/accuracy.md."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Backend:
    device: str
    kernel: str
    dtype: torch.dtype

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.dtype)

    def chance(self, probability, *shape):
        return torch.rand(shape, device=self.device) < probability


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


def widen(value):
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def differentiate(function, inputs, grads, wanted=None):
    """The outputs named in `grads`, and the gradients of the `wanted` inputs (by default, all that can have one)."""
    if wanted is None:
        wanted = [name for name, x in inputs.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    leaves = {name: inputs[name].detach().requires_grad_() for name in wanted}
    outputs = function(**{**inputs, **leaves})
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {name: output.detach() for name, output in zip(grads, outputs, strict=True)}
    pairs = [(y, grad) for y, grad in zip(outputs, grads.values(), strict=True) if y.requires_grad]
    if leaves:
        found = torch.autograd.grad([y for y, _ in pairs], list(leaves.values()), [grad for _, grad in pairs])
        results.update(zip(leaves, found, strict=True))
    return results


# Below this many elements, the ratio of two L2 errors is too noisy to hold to a factor of two.
FEWEST_FOR_L2 = 256


def assert_accurate(name, ours, plain, exact, magnitude, dtype, ordinary):
    assert ours.shape == exact.shape, name
    assert ours.dtype == plain.dtype, name
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite].double(), exact[~finite], equal_nan=True, msg=f"{name}: not finite")
    if not finite.any():
        return
    error = (ours.double() - exact)[finite]
    plain_error = (plain.double() - exact)[finite].nan_to_num(0, 0, 0)
    eps = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 1)
    allowed = 2 * plain_error.abs().max() + eps * magnitude[finite].max()
    assert error.abs().max() <= allowed, f"{name}: largest error {error.abs().max():.3g}, allowed {allowed:.3g}"
    size = exact[finite].norm()
    if ordinary and exact[finite].count_nonzero() >= FEWEST_FOR_L2:
        relative, allowed = error.norm() / size, max(2 * plain_error.norm() / size, 2e-6)
        assert relative <= allowed, f"{name}: relative L2 error {relative:.3g}, allowed {allowed:.3g}"


def compare_with(reference, magnitudes, ours, inputs, grads, ordinary):
    """Holds `differentiate`'s results to the rules. `magnitudes` gives, by name, the size of each one's terms."""
    wanted = [name for name in ours if name not in grads]
    wide_inputs = {name: widen(x) for name, x in inputs.items()}
    wide_grads = {name: widen(x) for name, x in grads.items()}
    plain = differentiate(reference, inputs, grads, wanted)
    exact = differentiate(reference, wide_inputs, wide_grads, wanted)
    sizes = magnitudes(wide_inputs, wide_grads)
    # The type is that of the least precise tensor that the call rounds to.
    dtype = max((x.dtype for x in grads.values()), key=lambda each: torch.finfo(each).eps)
    for name in ours:
        rounding = max(dtype, ours[name].dtype, key=lambda each: torch.finfo(each).eps)
        assert_accurate(name, ours[name], plain[name], exact[name], sizes[name], rounding, ordinary)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
