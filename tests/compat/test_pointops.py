import gc
import weakref

import pytest
import torch

from sidelong import _edge_sort
from sidelong.compat import _edge_cache, pointops
from support import differentiate, relay

EDGES, HEADS, DIM = 300, 3, 8


def relation(query, key, weight, index_target, index_refer):
    return (query[index_target] * key[index_refer] * weight).sum(-1)


def fusion(weight, value, index_target, index_refer):
    return torch.zeros_like(value).index_add(0, index_target, weight[..., None] * value[index_refer])


@pytest.fixture
def device(each_device):
    return each_device.device


def make_steps(device, queries=20, keys=50):
    """For each step: its name, its formula, its inputs, and a strided gradient."""

    def randn(*shape):
        return torch.randn(shape, device=device)

    target, refer = (torch.randint(n, (EDGES,), dtype=torch.int32, device=device) for n in (queries, keys))
    indices = {"index_target": target, "index_refer": refer}
    first = {"query": randn(queries, HEADS, DIM), "key": randn(keys, HEADS, DIM), "weight": randn(DIM)}
    second = {"weight": randn(EDGES, HEADS), "value": randn(keys, HEADS, DIM)}
    return [
        ("attention_relation_step", relation, first | indices, relay(randn(EDGES, HEADS), (1, 0))),
        ("attention_fusion_step", fusion, second | indices, relay(randn(keys, HEADS, DIM), (2, 1, 0))),
    ]


def test_functions(device):
    for name, formula, inputs, grad in make_steps(device):
        found = differentiate(getattr(pointops, name), inputs, {"out": grad})
        torch.testing.assert_close(found, differentiate(formula, inputs, {"out": grad}), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("autocast", [False, True])
def test_extension_calls_add_into_their_outputs(device, autocast):
    for name, formula, inputs, grad in make_steps(device):
        expected = differentiate(formula, inputs, {"out": grad})
        found = {each: torch.ones_like(x, memory_format=torch.contiguous_format) for each, x in expected.items()}
        paired = [y for each, x in inputs.items() for y in ([x, found[each]] if each in found else [x])]
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            getattr(pointops, f"{name}_forward_cuda")(EDGES, HEADS, DIM, *inputs.values(), found["out"])
            getattr(pointops, f"{name}_backward_cuda")(EDGES, HEADS, DIM, *paired, grad)
        torch.testing.assert_close(found, {each: x + 1 for each, x in expected.items()}, atol=1e-4, rtol=1e-5)


def test_bad_extension_calls_write_nothing(device):
    _, _, inputs, grad = make_steps(device)[0]
    query, key, weight, target, refer = inputs.values()
    grads = [torch.zeros_like(x) for x in (query, query, weight)]  # pointops sizes the key's from the query
    arguments = (query, grads[0], key, grads[1], weight, grads[2], target, refer, grad)
    with pytest.raises(ValueError, match=r"grad_key must be torch.float32 \[50, 3, 8\]"):
        pointops.attention_relation_step_backward_cuda(EDGES, HEADS, DIM, *arguments)
    with pytest.raises(ValueError, match=r"m, g and c must be .* \(300, 3, 8\), got \(299, 3, 8\)"):
        pointops.attention_relation_step_backward_cuda(EDGES - 1, HEADS, DIM, *arguments)
    refer[7] = 50
    with pytest.raises(ValueError, match="got 50 at position 7"):
        pointops.attention_relation_step_backward_cuda(EDGES, HEADS, DIM, *arguments)
    assert not any(x.any() for x in grads)


@pytest.fixture
def sorts(monkeypatch):
    """A weak reference to the order of each sort so far."""
    orders, sort = [], _edge_sort.new_order

    def counted(*arguments):
        order = sort(*arguments)
        orders.append(weakref.ref(order))
        return order

    monkeypatch.setattr(_edge_sort, "new_order", counted)
    return orders


def assert_fusion_is_right(target, refer):
    weight, value = torch.randn(len(target), 2, device=target.device), torch.randn(9, 2, 4, device=target.device)
    torch.testing.assert_close(
        pointops.attention_fusion_step(weight, value, target, refer), fusion(weight, value, target, refer)
    )


def test_order_is_reused_until_an_index_changes(device, sorts):
    pairs = torch.randint(9, (2, 40), device=device)
    for _ in range(3):
        assert_fusion_is_right(pairs[0], pairs[1])
    assert len(sorts) == 1
    pairs[1, 5] = (pairs[1, 5] + 1) % 9
    assert_fusion_is_right(pairs[0], pairs[1])
    assert_fusion_is_right(pairs[1], pairs[0])
    assert_fusion_is_right(pairs[1, :30], pairs[0, :30])
    assert len(sorts) == 4


def test_new_tensor_at_the_same_address_is_sorted_again(device, sorts):
    target = torch.randint(9, (40,), device=device)
    for _ in range(10):
        assert_fusion_is_right(target, torch.randint(9, (40,), device=device))
    assert sum(order() is not None for order in sorts) <= _edge_cache._KEPT
    del target
    gc.collect()
    assert all(order() is None for order in sorts)


def test_inference_tensors_are_not_cached(device, sorts):
    with torch.inference_mode():
        target, refer = torch.randint(9, (2, 40), device=device)
        assert_fusion_is_right(target, refer)
        refer.copy_(refer.flip(0))
        assert_fusion_is_right(target, refer)
    assert len(sorts) == 2


def test_change_through_numpy_is_seen():
    target, refer = torch.randint(8, (2, 40))
    assert_fusion_is_right(target, refer)
    refer.numpy()[:] += 1
    assert_fusion_is_right(target, refer)
