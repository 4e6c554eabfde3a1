"""The reference is the specification, so it is held to values that come from elsewhere."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from sidelong import reference


def test_pair_attention_by_hand():
    q = torch.tensor([[[[2.0]]]])
    k = torch.tensor([[[[0.0], [math.log(3)], [5.0]]]])
    v = torch.tensor([[[[7.0], [14.0], [1000.0]]]])
    bias, mask = torch.tensor([0, math.log(2), 0]), torch.tensor([-10, -10, -math.inf])
    out, lse = reference.pair_attention(q, k, v, bias, mask, gate=torch.zeros_like(q), scale=0.5, return_lse=True)
    torch.testing.assert_close(out.item(), (1 * 7 + 6 * 14) / 7 / 2, rtol=1e-6, atol=0)
    torch.testing.assert_close(lse.item(), math.log(7) - 10, rtol=1e-6, atol=0)


def test_pair_attention_agrees_with_sdpa():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 4, 2, 9, 8, dtype=torch.float64)
    bias, mask = torch.randn(1, 2, 9, 9, dtype=torch.float64), torch.rand(4, 1, 1, 9) < 0.7
    mask[1] = False
    expected = scaled_dot_product_attention(q, k, v, torch.where(mask, bias, -math.inf))
    torch.testing.assert_close(reference.pair_attention(q, k, v, bias, mask), expected)


def test_softmax_by_hand():
    x = torch.tensor([[[0.0, 2 * math.log(2), 9.0], [9.0, 0.0, 0.0]]])
    out = reference.softmax(x, scale=0.5, causal=True, window=(1, None), sinks=torch.zeros(1))
    torch.testing.assert_close(out, torch.tensor([[[1 / 4, 2 / 4, 0], [0, 1 / 3, 1 / 3]]]))
    capped = reference.softmax(torch.tensor([-1e4, 1e4]), softcap=math.log(3) / 2)
    torch.testing.assert_close(capped, torch.tensor([0.25, 0.75]))


def test_residual_by_hand():
    terms, two = [torch.tensor([[0.0, 4.0]]), torch.tensor([2.0, 6.0])], torch.tensor([2.0, 2.0])
    normed, total = reference.residual_norm(terms, [1, 0.5], weight=two, bias=two, eps=0)
    assert (normed.tolist(), total.tolist()) == ([[0, 4]], [[1, 7]])
    normed, _ = reference.residual_norm(terms, [1, 0.5], weight=two, eps=0, rms=True)
    torch.testing.assert_close(normed, torch.tensor([[0.4, 2.8]]))
