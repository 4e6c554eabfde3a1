import pytest
import torch

import sidelong
from support import differentiate
from support.pair_attention import THROUGH_SCORES, check, compare, make_inputs, random_grads


@pytest.mark.parametrize("length", [1, 5, 16, 17, 33, 127, 129, 301])
def test_lengths(backend, length):
    inputs = make_inputs(backend, rows=5, queries=length, mask="float", gate=True)
    check(inputs, may_vanish=THROUGH_SCORES if length == 1 else ())  # a lone key has all the weight


@pytest.mark.parametrize("dim", [1, 3, 8, 16, 24, 32, 48, 63, 64, 65, 128])
def test_head_sizes(backend, dim):
    inputs = make_inputs(backend, queries=70, keys=150, dim=dim, mask="float", gate=True)
    if backend.kernel == "sm90" and dim > 64:
        with pytest.raises(ValueError, match=f"dim of at most 64 when sm90 is forced.* with {dim}"):
            sidelong.pair_attention(**inputs)
    else:
        check(inputs)


@pytest.mark.sanitize
@pytest.mark.parametrize("dim", [12, 32, 64])
@pytest.mark.parametrize("bias_type", [None, torch.float32])
def test_every_feature_at_once(backend, dim, bias_type):
    inputs = make_inputs(backend, batch=(2,), rows=5, queries=70, keys=330, dim=dim, mask="float", gate=True)
    inputs["pair_bias"] = backend.randn(2, 1, 2, 70, 330, dtype=bias_type)
    inputs["key_mask"][1, 2] = -torch.inf
    check(inputs | {"empty": "mean", "return_lse": True, "scale": 0.2})


@pytest.mark.sanitize
def test_more_work_than_multiprocessors(each_device):
    check(make_inputs(each_device, rows=150, heads=4, queries=20, keys=70))


@pytest.mark.parametrize("dim", [16, 32, 64])
@pytest.mark.reaches("forward<.*several rounds", "dq<.*several rounds", "dkv<.*several rounds")
def test_blocks_whose_work_tiles_differ_in_size(gpu, dim):
    """Five and seven tiles do not divide among a block's warpgroups. Some sit one out, or take the next rows."""
    inputs = make_inputs(gpu, rows=230, queries=260, keys=400, dim=dim, gate=True) | {"return_lse": True}
    inputs["key_mask"][:, 50:120, ..., 100:] = False
    inputs["key_mask"][:, 200:] = False
    check(inputs)


@pytest.mark.parametrize("tiles", [1, 2, 3, 4, 8])
@pytest.mark.reaches("forward<.*straddles, several rounds")
def test_work_tiles_that_straddle_rows_heads_and_batches(gpu, tiles):
    inputs = make_inputs(gpu, batch=(2,), rows=310 // tiles, heads=3, queries=64 * tiles - 3, keys=200, gate=True)
    inputs["key_mask"][:, 3::7, ..., 70:] = False
    inputs["key_mask"][:, 6:12, ..., :130] = False
    check(inputs | {"return_lse": True}, wanted=["v"])


@pytest.mark.sanitize
@pytest.mark.usefixtures("deterministic")
@pytest.mark.reaches("forward<.*several rounds")
@pytest.mark.parametrize(("dim", "rows"), [(64, 40), (32, 130)])
@pytest.mark.parametrize("deviation", [1, 100])
def test_work_tile_does_not_depend_on_the_one_before(gpu, dim, rows, deviation):
    """Too many work tiles for one round, and then few enough. The reference would take racecheck too long."""
    inputs = make_inputs(gpu, rows=rows, queries=260, keys=70, dim=dim, gate=True) | {"return_lse": True}
    inputs["q"] *= deviation
    last = inputs | {name: inputs[name][:, -8:] for name in ("q", "k", "v", "key_mask", "gate")}
    for whole, part in zip(sidelong.pair_attention(**inputs), sidelong.pair_attention(**last), strict=True):
        assert torch.equal(whole[:, -8:], part)


def test_batch_of_single_rows_that_share_a_bias(backend):
    inputs = make_inputs(backend, batch=(7,), rows=1, keys=150, mask="float", gate=True)
    inputs["key_mask"][3] = -torch.inf
    check(inputs | {"pair_bias": inputs["pair_bias"][:1], "empty": "mean", "return_lse": True})


@pytest.mark.parametrize(("queries", "keys"), [(32, 128), (1, 700), (700, 2), (450, 520)])
def test_queries_and_keys_differ(backend, queries, keys):
    check(make_inputs(backend, batch=(3,), rows=1, queries=queries, keys=keys))


def test_seventy_thousand_heads(each_device):
    check(make_inputs(each_device, batch=(2,), rows=8750, heads=4, queries=8, dim=16))


def test_each_batch_has_its_own_bias(backend):
    inputs = make_inputs(backend, batch=(2,))
    grads = random_grads(inputs)
    both = check(inputs, grads)
    for i in range(2):
        alone = [{name: x[i] for name, x in tensors.items()} for tensors in (both, inputs, grads)]
        compare(*alone)


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 2)])
def test_any_number_of_batch_axes(each_device, batch):
    check(make_inputs(each_device, batch=batch, queries=20, mask="float", gate=True) | {"return_lse": True})


@pytest.mark.parametrize(
    "shape",
    [
        (40, 50),
        (2, 40, 50),
        (1, 1, 2, 40, 50),
        (3, 1, 1, 40, 50),
        (3, 1, 2, 1, 50),
        (1, 50),
        (2, 1, 1, 2, 40, 50),
    ],
)
def test_bias_broadcasts(backend, shape):
    batch = (2, 3) if len(shape) > 5 else (3,)
    check(make_inputs(backend, batch=batch, queries=40, keys=50) | {"pair_bias": backend.randn(*shape)})


@pytest.mark.parametrize("shape", [(50,), (3, 1, 1, 50), (2, 1, 1, 1, 50), (2, 3, 1, 1, 1), ()])
def test_mask_broadcasts(backend, shape):
    inputs = make_inputs(backend, batch=(2,), queries=40, keys=50) | {"key_mask": backend.randn(*shape)}
    check(inputs, may_vanish=[] if 50 in shape else ["key_mask"])  # a softmax ignores a constant


@pytest.mark.parametrize("absent", [["pair_bias"], ["key_mask"], ["pair_bias", "key_mask"]])
def test_bias_and_mask_are_optional(backend, absent):
    check({name: x for name, x in make_inputs(backend, queries=130).items() if name not in absent})


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("empty", ["zero", "mean"])
@pytest.mark.parametrize("zero", [{"batch": (0,)}, {"rows": 0}, {"heads": 0}, {"queries": 0, "keys": 4}, {"keys": 0}])
def test_no_scores_give_zeros(each_device, zero, empty):
    inputs = make_inputs(each_device, **{"queries": 4, **zero}, mask="float", gate=True)
    inputs |= {"empty": empty, "return_lse": True}
    results = differentiate(sidelong.pair_attention, inputs, random_grads(inputs))
    assert results.pop("lse").isneginf().all()
    for name, result in results.items():
        assert result.shape == inputs["q" if name == "out" else name].shape
        assert result.eq(0).all(), name


@pytest.mark.large
def test_past_two_billion_elements(gpu):
    shape = (1, 270_000, 4, 64, 32)
    q, k, v, grad = (torch.randn(shape, device="cuda", dtype=gpu.dtype) for _ in range(4))
    rowwise = {"q": q, "k": k, "v": v, "key_mask": gpu.chance(0.9, 1, shape[1], 1, 1, 64)}
    bias = {"pair_bias": gpu.randn(1, 1, 4, 64, 64)}
    ours = differentiate(sidelong.pair_attention, rowwise | bias, {"out": grad}, ["q", "k", "v"])
    ours, rowwise = ({name: x[:, -8:] for name, x in tensors.items()} for tensors in (ours, rowwise))
    compare(ours, rowwise | bias, {"out": grad[:, -8:]})


@pytest.mark.large
@pytest.mark.parametrize(("length", "wanted"), [(3000, []), (2048, ["q", "k", "v", "pair_bias"])])
def test_long_triangle_attention(gpu, length, wanted):
    q, k, v = (torch.randn(1, length, length, 4, 32, device="cuda", dtype=gpu.dtype).transpose(2, 3) for _ in range(3))
    rowwise = {"q": q, "k": k, "v": v, "key_mask": gpu.chance(0.9, 1, length, 1, 1, length)}
    bias = {"pair_bias": gpu.randn(1, 1, 4, length, length)}
    grad = torch.zeros_like(q)  # so that the bias gradient is that of the rows compared
    grad[:, -2:].normal_()
    ours = differentiate(sidelong.pair_attention, rowwise | bias, {"out": grad}, wanted)
    ours = {name: x if name == "pair_bias" else x[:, -2:] for name, x in ours.items()}
    compare(ours, {name: x[:, -2:] for name, x in rowwise.items()} | bias, {"out": grad[:, -2:]})
