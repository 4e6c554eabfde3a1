"""The pair layers split by rows. test_ranks.py starts these under torchrun, on two ranks and on four."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor

import sidelong
from sidelong._cli.bench.model_blocks import randomize
from sidelong._cli.measure import peak_bytes
from support import Backend, differentiate
from support.layers import LAYERS, UPDATES, learnable, make_inputs, run
from support.ranks import spread

pytest_plugins = ["support.ranks"]

CPU = Backend("cpu", "", torch.float32)
BY_ROWS = {"z": 1, "mask": 1}


def assert_near(found, expected, tolerance=1e-5):
    for name, x in expected.items():
        assert (found[name].full_tensor() - x).float().norm() <= tolerance * x.float().norm(), name


def check(mesh, layer, inputs, axes=BY_ROWS, autocast=None, tolerance=1e-5):
    function = partial(run, sidelong, layer, autocast)
    grads = {"out": torch.randn_like(function(**inputs))}
    found = differentiate(function, spread(mesh, inputs, axes), spread(mesh, grads, {}), learnable(inputs))
    assert_near(found, differentiate(function, inputs, grads, learnable(inputs)), tolerance)
    return found


@pytest.mark.parametrize("tokens", [5, 11])  # on four ranks, the last has no row of five
@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer(mesh, layer, tokens):
    inputs = make_inputs(CPU, layer, tokens, hidden=6, biases=True)
    if layer != "bias":
        inputs |= {"residual": tokens == 5, "dropout_scale": torch.rand(2, tokens, 1, 1)}
    out = check(mesh, layer, inputs)["out"]
    assert out.placements == (Shard(2 if layer == "bias" else 1),)


def test_the_ending_nodes_options_and_a_mask_that_broadcasts(mesh):
    inputs = make_inputs(CPU, "ending", 7, batch=()) | {"transpose_bias": False, "empty": "mean", "rms": True}
    check(mesh, "ending", inputs | {"mask": torch.arange(7)[None] < 5}, {"z": 0})


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("layer", ["incoming", "ending"])
def test_autocast(mesh, layer, dtype, tolerance):
    assert check(mesh, layer, make_inputs(CPU, layer), autocast=dtype, tolerance=tolerance)["out"].dtype == dtype


@pytest.mark.parametrize("layer", UPDATES)
def test_in_place(mesh, layer):
    inputs = make_inputs(CPU, layer)
    expected = run(sidelong, layer, **inputs, residual=True)
    sharded = spread(mesh, inputs, BY_ROWS)
    assert run(sidelong, layer, **sharded, inplace=True) is sharded["z"]
    assert_near(sharded, {"z": expected})


def block_results(block, z, mask, grad):
    z = z.detach().requires_grad_()
    out = block(z, mask)
    leaves = {"z": z} | dict(block.named_parameters())
    return {"out": out} | dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True))


@pytest.mark.parametrize("with_batch", [False, True], ids=["rows", "batch and rows"])
def test_block_with_dropout_has_rank_zeros_random_numbers(mesh, with_batch):
    placements = [Shard(0), Shard(1)] if with_batch else [Shard(1)]
    mesh = init_device_mesh("cpu", (mesh.size() // 2, 2)) if with_batch else mesh
    block = randomize(sidelong.nn.PairBlock(16, heads=2, dim=8)).train()
    tensors = torch.randn(2, 13, 13, 16), torch.rand(2, 13, 13) < 0.8, torch.randn(2, 13, 13, 16)
    torch.manual_seed(0)
    expected = block_results(block, *tensors)
    sharded = [distribute_tensor(x, mesh, placements) for x in tensors]
    block = distribute_module(copy.deepcopy(block), mesh)
    torch.manual_seed(dist.get_rank())
    assert_near(block_results(block, *sharded), expected)


def test_peak_memory(mesh, capsys):
    """test_ranks.py compares what this prints, in pair tensors."""
    block, tokens = randomize(sidelong.nn.PairBlock(32, heads=1)), 131
    tensors = [torch.randn(1, tokens, tokens, 32), torch.ones(1, tokens, tokens), torch.randn(1, tokens, tokens, 32)]

    def least_peak(work):
        """Gloo's threads sometimes release a buffer late, which only adds to a peak."""
        return min(peak_bytes(work, torch.device("cpu")) for _ in range(5)) / tensors[0].nbytes

    def peaks():
        both = least_peak(lambda: block_results(block, *tensors))
        with torch.no_grad():
            return both, least_peak(lambda: block(*tensors[:2]))

    alone = peaks()
    block, tensors[:] = distribute_module(block, mesh), [distribute_tensor(x, mesh, [Shard(1)]) for x in tensors]
    with capsys.disabled():
        print("\npeaks {:.2f} {:.2f} {:.2f} {:.2f}\n".format(*alone, *peaks()), end="")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, mesh: {"z": x["z"].redistribute(mesh, [Shard(2)])}, "along axes other than columns and width"),
        (lambda x, mesh: {"a": x["a"].full_tensor()}, "a must be a DTensor"),
        (lambda x, mesh: {"output": x["output"][1:]}, "output must have shape"),
        (lambda x, mesh: {"z": x["z"][:, :, 1:], "mask": None}, "11, 10"),
        (lambda x, mesh: {"a": x["a"].requires_grad_(), "inplace": True}, "inplace must be False"),
        (
            lambda x, mesh: {"mask": distribute_tensor(torch.ones(11, 11), mesh, [Replicate()])},
            "mask must have z's axes",
        ),
    ],
)
def test_every_rank_refuses(mesh, change, message):
    inputs = spread(mesh, make_inputs(CPU, "outgoing"), BY_ROWS)
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        run(sidelong, "outgoing", **inputs | change(inputs, mesh))
