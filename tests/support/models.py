"""Runs a protein model's own layer with and without sidelong, and compares the two."""

from collections import Counter, defaultdict
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sidelong.compat import models


@contextmanager
def installed(model):
    models.install(model)
    try:
        yield
    finally:
        models.uninstall(model)


class Calls(TorchDispatchMode):
    """Counts sidelong's passes, and PyTorch's own softmaxes and attentions."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.name()
        if name.startswith("sidelong::"):
            self.counts["backward" if "backward" in name else "forward"] += 1
        elif "softmax" in name or "attention" in name:
            self.counts["pytorch"] += 1
        return function(*args, **(kwargs or {}))


def padding(lengths, device):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).float().to(device)


def evaluate(module, run, inputs, kept, dtype=torch.float32, train=True):
    """The outputs where `kept`, each gradient of a loss on those, and the calls made. 16-bit types use autocast."""
    inputs = [x.clone().requires_grad_(train) for x in inputs]
    device = inputs[0].device
    with Calls() as calls, torch.set_grad_enabled(train):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            outputs = run(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        results = {f"output {i}": x[mask.bool()].float() for i, (x, mask) in enumerate(zip(outputs, kept, strict=True))}
        if train:
            generator = torch.Generator().manual_seed(1)
            loss = sum((x * torch.randn(x.shape, generator=generator).to(device)).sum() for x in results.values())
            leaves = {f"input {i}": x for i, x in enumerate(inputs)} | dict(module.named_parameters())
            grads = torch.autograd.grad(loss, list(leaves.values()))
            results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return results, calls.counts


@contextmanager
def relus_as_in_first_run(module):
    """Among millions of inputs, rounding takes a few across zero, and each then moves every gradient by about 1e-4."""
    passed = defaultdict(list)
    calls = Counter()

    def replay(layer, inputs, output):
        if calls[layer] == len(passed[layer]):
            passed[layer].append(inputs[0] > 0)
        calls[layer] += 1
        return inputs[0] * passed[layer][calls[layer] - 1]

    hooks = [layer.register_forward_hook(replay) for layer in module.modules() if isinstance(layer, torch.nn.ReLU)]
    yield calls.clear
    for hook in hooks:
        hook.remove()


def assert_matches(ours, exact, rounded=None):
    """Within 2e-5 of the model's float32 results. Under autocast, within twice the model's own error, `rounded`."""
    assert ours.keys() == exact.keys()
    typical = torch.stack([x.square().mean().sqrt() for x in exact.values()]).median()
    wrong = []
    for name, right in exact.items():
        # A softmax ignores a constant, so the offset of a pair bias's norm has a gradient of nothing but rounding.
        size = typical * right.numel() ** 0.5
        vanishes = right.norm() < 1e-4 * size
        assert not vanishes or name.endswith(".bias"), f"{name} is zero, which would hide any error"
        size = size if vanishes else right.norm()
        error = (ours[name] - right).norm() / size
        allowed = 2e-5 if rounded is None else 2 * max((rounded[name] - right).norm() / size, 2**-8)
        if not error <= allowed:
            wrong.append(f"{name}: relative error {error:.2g}, allowed {allowed:.2g}")
    assert not wrong, "\n".join(wrong)


def check_layer(model, module, run, inputs, kept, attentions, dtype=torch.float32, train=True, patched_run=None):
    """`attentions` is how many calls must reach sidelong, in each direction. None may be left to PyTorch."""
    # In 16 bits, such crossings are part of the model's own error.
    with relus_as_in_first_run(module if dtype == torch.float32 else torch.nn.Module()) as next_run:
        exact, calls = evaluate(module, run, inputs, kept, train=train)
        assert calls.keys() == {"pytorch"}
        rounded = None if dtype == torch.float32 else evaluate(module, run, inputs, kept, dtype, train)[0]
        next_run()
        with installed(model):
            ours, calls = evaluate(module, patched_run or run, inputs, kept, dtype, train)
    assert calls == Counter(forward=attentions, backward=attentions * train)
    assert_matches(ours, exact, rounded)
