"""One way to run pair attention, and the tensors in the layout that it is given. Laying them out is not timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sidelong._cli.bench.contest import compile_afresh
from sidelong._cli.bench.pair_shapes import Case

Change = Callable[[Tensor], Tensor]


def unchanged(x: Tensor) -> Tensor:
    return x


def heads_after_length(x: Tensor) -> Tensor:
    return x.transpose(2, 3)


@dataclass(frozen=True)
class Contender:
    attend: Callable[..., Tensor]  # of q, k, v and the pair bias, and of `gate` if it fuses one
    swap_in: Change = unchanged  # turns sidelong's axes into those of its q, k and v, and back
    swap_out: Change = unchanged  # the same for its output
    store: Change = Tensor.contiguous  # lays out each of those in memory
    store_bias: Change = unchanged
    fuses_gate: bool = False
    scales_q: bool = True  # or it is given q times the scale

    def work(self, case: Case, train: bool) -> Callable[[], Sequence[Tensor]]:
        """A call that gives the output, and in training the gradients of q, k, v and any gate and bias."""
        q = case.q if self.scales_q else case.q * case.shape.dim**-0.5
        q, k, v = (self.store(self.swap_in(x)).detach() for x in (q, case.k, case.v))
        gate = None if case.gate is None else self.store(self.swap_out(case.gate)).detach()
        bias = None if case.pair_bias is None else self.store_bias(case.pair_bias).detach()
        leaves = [x.requires_grad_(train) for x in (q, k, v, gate, bias) if x is not None]
        grad_out = self.store(self.swap_out(case.grad_out)) if train else None
        apply_gate = None if gate is None or self.fuses_gate else compile_afresh(lambda out, gate: out * gate.sigmoid())

        def run() -> Sequence[Tensor]:
            out = self.attend(q, k, v, bias, gate=gate) if self.fuses_gate else self.attend(q, k, v, bias)
            if apply_gate is not None:
                out = apply_gate(out, gate)
            return (out, *torch.autograd.grad(out, leaves, grad_out)) if train else (out,)

        return run

    def checked_parts(self, case: Case, results: Sequence[Tensor]) -> list[Tensor]:
        """The results with sidelong's axes, and without the padded rows."""
        swaps = [self.swap_out, *[self.swap_in] * 3, *[self.swap_out] * (case.gate is not None)]
        rows = case.shape.unpadded(case.shape.rows)
        by_row = [swap(x.detach())[:, :rows] for swap, x in zip(swaps, results, strict=False)]
        if len(by_row) > 1 and not self.scales_q:
            by_row[1] = by_row[1] * case.shape.dim**-0.5
        return [*by_row, *results[len(swaps) :]]
