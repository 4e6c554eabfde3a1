"""`Edges` that are built inside a compiled program, an exported one or a CUDA graph, which then gets other indices."""

import io
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode

import sidelong
from sidelong import Edges, _edge_sort
from support import assert_same_bits, differentiate
from support.edges import PIECE, random_edges


class Attend(torch.nn.Module):
    def forward(self, x, target, source):
        return sidelong.edge_attention(x, x, x, Edges(target, source, x.shape[0], x.shape[0]))


class AttendToNearest(torch.nn.Module):
    def forward(self, x, positions):
        return sidelong.edge_attention(x, x, x, Edges.from_positions(positions, 5))


def make_inputs(device, points=30, count=1500, hub=0):
    edges = random_edges(device, count - 2 * hub, points, points, pads=0.1, hub=hub)
    return {"x": torch.randn(points, 2, 8, device=device), "target": edges.target, "source": edges.source}


def assert_same_as_eager(recorded, module, inputs):
    grads = {"out": torch.randn_like(inputs["x"])}
    assert_same_bits(*(differentiate(each, inputs, grads, ["x"]) for each in (recorded, module)))


def assert_bad_index_shows(recorded, inputs):
    inputs["source"][7] = len(inputs["x"])
    inputs["target"][7] = 0
    if inputs["x"].is_cuda:
        assert recorded(**inputs).isnan().all()
    else:
        with pytest.raises(ValueError, match=f"got {len(inputs['x'])} at position 7"):
            recorded(**inputs)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_program_takes_any_graph(each_device, backend):
    torch.compiler.reset()
    compiled = torch.compile(Attend(), fullgraph=True, dynamic=True, backend=backend)
    assert_same_as_eager(compiled, Attend(), make_inputs(each_device.device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(compiled, Attend(), make_inputs(each_device.device, 41, 2001, hub=3 * PIECE))
    assert_bad_index_shows(compiled, make_inputs(each_device.device))


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_export_takes_any_graph(each_device, strict):
    points, count = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    sizes = {"x": {0: points}, "target": {0: count}, "source": {0: count}}
    program = torch.export.export(Attend(), (), make_inputs(each_device.device), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same_as_eager(loaded, Attend(), make_inputs(each_device.device, 41, 2001, hub=3 * PIECE))
    assert_bad_index_shows(loaded, make_inputs(each_device.device))


def test_the_search_is_recorded_too(each_device):
    def inputs(points):
        return {"x": each_device.randn(points, 2, 8), "positions": torch.rand(points, 3, device=each_device.device)}

    torch.compiler.reset()
    module = AttendToNearest()
    assert_same_as_eager(torch.compile(module, fullgraph=True, backend="aot_eager"), module, inputs(70))
    assert_same_as_eager(torch.export.export(module, (), inputs(70)).module(), module, inputs(70))


def test_compiled_code_hands_back_edges_that_work_as_any_do(each_device):
    torch.compiler.reset()
    index = torch.randint(-1, 30, (30, 4), device=each_device.device)
    edges = torch.compile(lambda index: Edges.from_neighbors(index, 30), fullgraph=True, backend="aot_eager")(index)
    x = each_device.randn(30, 2, 8)
    expected = sidelong.edge_attention(x, x, x, Edges.from_neighbors(index, 30))
    for each in (edges, pickle.loads(pickle.dumps(edges))):
        assert torch.equal(each.source, index)
        assert torch.equal(sidelong.edge_attention(x, x, x, each), expected)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 127, 128, 255, 256, 257, 1001])
@pytest.mark.parametrize("self_loops", [False, True])
def test_a_traced_order_has_the_size_of_a_real_one(count, self_loops):
    ends = torch.zeros(count, dtype=torch.int64)
    with FakeTensorMode() as mode:
        fake = _edge_sort.traced_order(mode.from_tensor(ends), mode.from_tensor(ends), 7, 10, self_loops)
    assert fake.shape == Edges(ends, ends, 7, 10, self_loops=self_loops)._order.shape


def test_a_cuda_graph_takes_new_indices(gpu):
    inputs, graph = make_inputs("cuda"), torch.cuda.CUDAGraph()
    x, grads = inputs["x"], {"out": torch.randn_like(inputs["x"])}
    differentiate(Attend(), inputs, grads)
    with torch.cuda.graph(graph):
        results = differentiate(Attend(), inputs, grads)
        edges = Edges(inputs["target"], inputs["source"], len(x), len(x))
    for hub in (2 * PIECE, 0):
        for name, new in make_inputs("cuda", hub=hub).items():
            inputs[name].copy_(new)
        graph.replay()
        edges.check()
        assert_same_bits(results, differentiate(Attend(), inputs, grads))
    inputs["target"][7], inputs["source"][7] = 0, 2**40
    graph.replay()
    assert results["out"].isnan().all()
    for use in (Edges.check, pickle.dumps):
        with pytest.raises(ValueError, match="at position 7"):
            use(edges)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_needs_the_counts(gpu):
    ends = torch.zeros(5, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="must be given in a CUDA graph"):
        Edges(ends, ends, 3)
