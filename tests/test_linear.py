"""The float32 linear map of the diffusion steps, which uses Hopper's tensor cores."""

import pytest
import torch
from torch.nn.functional import linear as plain

import sidelong
from sidelong import _linear
from sidelong._linear import linear

hopper = pytest.mark.gpu("sm90")


def operands(tokens, features, channels, device="cuda"):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device) for shape in ((tokens, channels), (features, channels), (features,))]


def errors(*given):
    """Ours and cuBLAS's, as L2 norms over the exact result's."""
    exact = plain(*(x.double() for x in given))
    return [((f(*given) - exact).norm() / exact.norm()).item() for f in (linear, plain)]


@hopper
@pytest.mark.parametrize("kind", ["normal", "positive", "outliers", "tiny"])
@pytest.mark.parametrize(("tokens", "features", "channels"), [(768, 3072, 768), (768, 768, 1536), (6144, 512, 128)])
def test_a_denoisers_products_are_as_exact_as_float32s(tokens, features, channels, kind):
    """Truncation would add up most where all the terms have one sign. There cuBLAS can be within a last place."""
    x, weight, _ = operands(tokens, features, channels)
    if kind == "positive":
        x, weight = x.abs(), weight.abs()
    elif kind == "outliers":
        x = x * (3 * torch.randn_like(x)).exp()
    elif kind == "tiny":
        x = x * 1e-25
    with sidelong.record_kernels() as kernels:
        ours, theirs = errors(x, weight)
    assert [name.partition("<")[0] for name in kernels] == ["linear"]
    print(f"{ours:.2e}, and cuBLAS {theirs:.2e}")
    assert ours <= max(theirs, torch.finfo(torch.float32).eps)


@hopper
@pytest.mark.memcheck
def test_every_tile_and_ragged_ends(deterministic):
    with sidelong.record_kernels() as kernels:
        for tokens in (1, 23, 39, 55, 63, 79, 95, 111, 127, 383):
            features = 128 * torch.cuda.get_device_properties().multi_processor_count - 3
            assert errors(*operands(tokens, features, 292))[0] < 3e-7
    assert len(set(kernels)) == 9


@hopper
@pytest.mark.sanitize
def test_views():
    x, weight, bias = operands(80, 100, 73)
    for given in [
        (x[:, 1:], weight[:, :72], bias),
        (x.T[:, None], x.T[:50], bias[::2]),
        (x[:1, :4].expand(9, 4), weight[:, :4]),
    ]:
        assert errors(*given)[0] < 3e-7
    assert linear(x[:0, :72], weight[:, :72]).shape == (0, 100)


@hopper
def test_a_nan_reaches_only_its_token():
    x, weight, bias = operands(50, 200, 64)
    x[17, 5] = torch.nan
    assert torch.equal(
        linear(x, weight, bias).isnan(), (torch.arange(50, device="cuda") == 17)[:, None].expand(50, 200)
    )


def test_a_cpu_keeps_pytorchs_product():
    given = operands(5, 6, 8, "cpu")
    assert torch.equal(linear(*given), plain(*given))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({}, "x must be on a GPU that runs sm90"),
        ({"weight": torch.ones(6, 12)}, r"weight must have shape \[features, channels\]"),
        ({"bias": torch.ones(5)}, r"bias must have shape \[features\]"),
        ({"weight": torch.ones(6, 8).half()}, "weight must .*float32"),
        ({"x": torch.ones(5, 7)}, "x must have ascending rows that start at multiples of 16 bytes"),
    ],
)
def test_the_library_refuses(changed, message):
    with pytest.raises(ValueError, match=f"linear: {message}"):
        _linear.forward(_linear.Inputs(*operands(5, 6, 8, "cpu"))._replace(**changed))
