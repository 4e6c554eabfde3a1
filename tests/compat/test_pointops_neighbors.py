"""The queries, the sampling and the gathers of the pointops drop-in, and its `install()`."""

import sys
from types import ModuleType

import pytest
import torch

from sidelong.compat import pointops
from support import differentiate
from support.neighbors import all_pairs, farthest_one_by_one

SIZES, NEW_SIZES = [50, 2, 30], [12, 3, 7]


def make_clouds(device, sizes):
    """The positions, the offsets, and each point's cloud."""
    sizes = torch.tensor(sizes, device=device)
    return torch.rand(int(sizes.sum()), 3, device=device), sizes.cumsum(0).int(), torch.repeat_interleave(sizes)


def test_offsets_and_batches(each_device):
    _, offset, batch = make_clouds(each_device.device, [3, 0, 2])
    torch.testing.assert_close(pointops.offset2batch(offset), batch)
    torch.testing.assert_close(pointops.batch2offset(batch), offset)


def test_knn_query(each_device):
    xyz, offset, batch = make_clouds(each_device.device, SIZES)
    new_xyz, new_offset, new_batch = make_clouds(each_device.device, NEW_SIZES)
    for given, named in [((), {}), ((new_xyz, new_offset.long()), {"queries": new_xyz, "query_batch": new_batch})]:
        index, distance = all_pairs(xyz, 4, batch=batch, **named)
        assert (index < 0).any()
        torch.testing.assert_close(pointops.knn_query(4, xyz, offset, *given), (index.int(), distance.clamp(max=1e5)))


def test_farthest_point_sampling(each_device):
    xyz, offset, batch = make_clouds(each_device.device, SIZES)
    expected = farthest_one_by_one(xyz, NEW_SIZES, batch)
    expected[14] = 50  # the second cloud has run out
    found = pointops.farthest_point_sampling(xyz, offset, make_clouds(each_device.device, NEW_SIZES)[1])
    torch.testing.assert_close(found, expected.int())


def assert_same_function(ours, plain, **inputs):
    grads = {"out": torch.randn_like(plain(**inputs))}
    torch.testing.assert_close(differentiate(ours, inputs, grads), differentiate(plain, inputs, grads))


def test_grouping(each_device):
    xyz, offset, _ = make_clouds(each_device.device, SIZES)
    new_xyz, new_offset, _ = make_clouds(each_device.device, NEW_SIZES)
    index, _ = pointops.knn_query(4, xyz, offset, new_xyz, new_offset)

    def ours(feat, xyz, new_xyz):
        grouped, found = pointops.knn_query_and_group(feat, xyz, offset, new_xyz, new_offset, nsample=4, with_xyz=True)
        assert torch.equal(found, index)
        assert torch.equal(pointops.grouping(index, feat, xyz), grouped[..., 3:])
        return grouped

    def plain(feat, xyz, new_xyz):
        return torch.cat([xyz[index] - new_xyz[:, None], feat[index]], -1) * (index >= 0)[..., None]

    assert_same_function(ours, plain, feat=torch.randn(len(xyz), 5, device=xyz.device), xyz=xyz, new_xyz=new_xyz)


@pytest.mark.parametrize("channels", [5, 48, 512])
def test_interpolation(each_device, channels):
    xyz, offset, batch = make_clouds(each_device.device, SIZES)
    new_xyz, new_offset, new_batch = make_clouds(each_device.device, NEW_SIZES)
    new_xyz[0] = xyz[3]
    index, distance = all_pairs(xyz, 3, new_xyz, batch=batch, query_batch=new_batch)
    weights = torch.nn.functional.normalize(1 / (distance + 1e-8), p=1)
    assert_same_function(
        lambda feat: pointops.interpolation(xyz, new_xyz, feat, offset, new_offset),
        lambda feat: (weights[..., None] * feat[index]).sum(1),
        feat=torch.randn(len(xyz), channels, device=xyz.device),
    )


def test_bad_input_is_an_error():
    xyz, offset, _ = make_clouds("cpu", SIZES)
    with pytest.raises(ValueError, match=r"knn_query: offset must be int32 or int64 \[clouds\], got torch.float32"):
        pointops.knn_query(4, xyz, offset.float())
    with pytest.raises(ValueError, match="new_offset must have offset's 3 clouds, got 2"):
        pointops.farthest_point_sampling(xyz, offset, offset[:2])
    with pytest.raises(ValueError, match=r"feat must have shape \[82, channels\], got \[81, 3\]"):
        pointops.interpolation(xyz, xyz, xyz[1:], offset, offset)
    with pytest.raises(ValueError, match="nsample and offset must be given"):
        pointops.knn_query_and_group(xyz, xyz, offset)


def test_install_gives_way_to_the_real_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pointops", real := ModuleType("pointops"))
    assert not pointops.install()
    assert __import__("pointops") is real
    del sys.modules["pointops"]
    assert pointops.install()
    assert __import__("pointops") is pointops
