"""The pair layers and their modules under PyTorch's features."""

import copy
from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sidelong
from sidelong._cli import eager_layers
from sidelong._cli.bench.model_blocks import randomize
from sidelong._cli.measure import peak_bytes
from sidelong.nn import PairBlock
from support import Backend, differentiate, widen
from support.calls import assert_near, library_calls, weighted_sum
from support.layers import LAYERS, UPDATES, learnable, make_inputs, results, run


def make_block(backend, **options):
    return randomize(PairBlock(backend.layer_width, heads=2, dim=16, **options)).to(backend.device)


def make_pairs(backend, n=9, batch=2):
    mask = backend.chance(0.8, batch, n, n) | torch.eye(n, dtype=torch.bool, device=backend.device)
    return backend.randn(batch, n, n, backend.layer_width), mask


def with_gradients(function, module, z, mask):
    z = z.detach().requires_grad_()
    out = function(z, mask)
    return out, *torch.autograd.grad(weighted_sum([out]), [z, *module.parameters()])


def exact_block(block, z, mask):
    wide = copy.deepcopy(block).double()
    return with_gradients(partial(eager_layers.run_block, wide), wide, z.double(), mask)


@pytest.mark.parametrize("training", [False, True])
def test_block_is_the_five_layers(each_device, training):
    block, (z, mask) = make_block(each_device).train(training), make_pairs(each_device)
    torch.manual_seed(1)
    with library_calls() as calls:
        found = with_gradients(block, block, z, mask)
    assert calls.counts() == {"forward": 5, "backward": 5}
    torch.manual_seed(1)
    assert_near(found, exact_block(block, z, mask))


def test_default_block_is_alphafold_3s():
    block = PairBlock(128)
    assert (
        sum(p.numel() for p in block.parameters())
        == 2 * (6 * 128**2 + 512) + 2 * (5 * 128**2 + 768) + 12 * 128**2 + 256
    )
    assert block.outgoing.a.weight.std().item() == pytest.approx(128**-0.5, rel=0.03)
    assert block.transition.hidden.weight.std().item() == pytest.approx(64**-0.5, rel=0.03)
    z = torch.randn(1, 50, 50, 128)
    assert torch.equal(block(z), z)
    scales = block.dropout_scales(z)
    assert [list(x.shape) for x in scales] == [[1, 1, 50, 128]] * 3 + [[1, 50, 1, 128]]
    assert all((x == 0).float().mean().item() == pytest.approx(0.25, abs=0.03) for x in scales)
    assert all(x.max().item() == pytest.approx(4 / 3) for x in scales)
    assert not torch.equal(scales[0], scales[1])


def test_block_in_place(each_device):
    block, (z, mask) = make_block(each_device), make_pairs(each_device, n=20)
    with torch.inference_mode():
        expected = block(z, mask)
        assert block(z, mask, inplace=True) is z
    assert_near([z], [expected.double()])


def test_in_place_on_one_template_of_several(each_device):
    block, (z, _) = make_block(each_device), make_pairs(each_device, n=9)
    templates = torch.stack([z[:1], z[:1]], 1)
    with torch.inference_mode():
        expected = block(templates[:, 1:])
        block(templates[:, 1].unsqueeze(1), inplace=True)
    assert_near([templates[:, 1:]], [expected.double()])
    assert torch.equal(templates[:, 0], z[:1])


@pytest.mark.parametrize("layer", UPDATES)
def test_in_place_memory(each_device, layer):
    """U is one pair tensor in the products' type."""
    n, width = (768, 128) if each_device.device == "cuda" else (320, 64)
    inputs = make_inputs(each_device, layer, n, width, batch=(1,), heads=width // 32)
    work = partial(run, sidelong, layer, **inputs, inplace=True)
    work()  # the library of products keeps memory of its own
    slack = 2e6 * torch.get_num_threads() if each_device.device == "cpu" else 0  # each thread has a strip
    assert peak_bytes(work, inputs["z"].device) <= 1.5 * inputs["z"].nbytes + slack


def test_a_changed_weight_is_used(each_device):
    block, (z, mask) = make_block(each_device), make_pairs(each_device)
    optimizer = torch.optim.SGD(block.parameters(), 0.01)
    first = block(z, mask)
    first.float().square().mean().backward()
    optimizer.step()
    block.ending.output.weight.data.mul_(-1)
    assert (block(z, mask) - first).abs().max() > 0.1
    assert_near(with_gradients(block, block, z, mask), exact_block(block, z, mask))


def test_replay_uses_the_weights_of_its_time(gpu):
    block, (z, mask) = make_block(gpu), make_pairs(gpu, n=40)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(block, block, z, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        found = with_gradients(block, block, z, mask)
    for parameter in block.parameters():
        parameter.data.mul_(-0.9)
    graph.replay()
    assert_near(found, exact_block(block, z, mask))


@pytest.mark.parametrize("inplace", [False, True])
def test_compiled_at_any_length(each_device, inplace):
    torch.compiler.reset()
    block = make_block(each_device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (9, 21):
        z, mask = make_pairs(each_device, n)
        exact = exact_block(block, z, mask)
        with (
            torch.compiler.set_stance("default" if n == 9 else "fail_on_recompile"),
            torch.set_grad_enabled(not inplace),
        ):
            if inplace:
                compiled(z, mask, inplace=True)
                assert_near([z], exact[:1])
            else:
                assert_near(with_gradients(compiled, block, z, mask), exact)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_with_dropout(each_device, reentrant):
    block, (z, mask) = make_block(each_device).train(), make_pairs(each_device)

    def gradients(function):
        torch.manual_seed(1)
        block.zero_grad()
        x = z.clone().requires_grad_()
        weighted_sum([function(x, mask)]).backward()
        return [x.grad, *(p.grad for p in block.parameters())]

    assert_near(gradients(partial(checkpoint, block, use_reentrant=reentrant)), [x.double() for x in gradients(block)])


@pytest.mark.usefixtures("deterministic")
def test_second_backward_pass_of_a_kept_graph(each_device):
    block, (z, mask) = make_block(each_device), make_pairs(each_device)
    loss, leaves = weighted_sum([block(z.requires_grad_(), mask)]), [z, *block.parameters()]
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)


def test_program_exported_without_gradients_has_them(each_device):
    block, (z, mask) = make_block(each_device), make_pairs(each_device)
    with torch.no_grad():
        module = torch.export.export(block, (z, mask)).module()
    assert_near(with_gradients(module, module, z, mask), exact_block(block, z, mask))


@pytest.mark.parametrize("layer", LAYERS)
def test_vmap_over_pairs_is_one_call(each_device, layer):
    inputs = make_inputs(each_device, layer, n=5, batch=(3, 2))
    z, mask = inputs.pop("z"), inputs.pop("mask", None)
    inputs |= {} if mask is None else {"mask": mask[0]}
    wide = {name: widen(x) for name, x in inputs.items()}

    def ours(x):
        return run(sidelong, layer, z=x, **inputs)

    def exact(x):
        return run(sidelong.reference, layer, z=x, **wide)

    with library_calls() as calls:
        assert_near([vmap(ours)(z)], [vmap(exact)(z.double())])
    assert calls.counts() == {"forward": 1}
    for transform in (
        lambda f: vmap(grad(lambda x: weighted_sum([f(x)]))),
        lambda f: grad(lambda x: weighted_sum([vmap(f)(x)])),
    ):
        with library_calls() as calls:
            assert_near([transform(ours)(z)], [transform(exact)(z.double())])
        assert calls.counts()["backward"] == 1
    assert_near([jacrev(lambda x: ours(x)[0, 1, 2])(z[0])], [jacrev(lambda x: exact(x)[0, 1, 2])(z[0].double())])


def test_gradients_of_each_sample_and_an_ensemble(each_device):
    block, (z, mask) = make_block(each_device), make_pairs(each_device, n=6, batch=3)
    weights = dict(block.named_parameters())

    def loss(weights, z, mask):
        return weighted_sum([functional_call(block, weights, (z[None], mask[None]))])

    found = vmap(grad(loss), (None, 0, 0))(weights, z, mask)
    for i in range(3):
        assert_near(
            [z[i], *(x[i] for x in found.values())], [z[i].double(), *exact_block(block, z[[i]], mask[[i]])[2:]]
        )

    both = {name: torch.stack([x, -x]) for name, x in weights.items()}
    outputs = vmap(lambda each: functional_call(block, each, (z, mask)))(both)
    assert torch.equal(outputs[1], functional_call(block, {name: -x for name, x in weights.items()}, (z, mask)))


@pytest.mark.parametrize("wanted", ["all", "z", "output"])
@pytest.mark.parametrize("layer", ["outgoing", "swiglu", "starting"])
def test_flops_are_the_plain_formulas(each_device, layer, wanted):
    inputs = make_inputs(each_device, layer)
    names, grads = learnable(inputs) if wanted == "all" else [wanted], {"out": torch.ones_like(inputs["z"])}
    counts = []
    for ops in (sidelong, sidelong.reference):
        with FlopCounterMode(display=False) as counter:
            differentiate(partial(run, ops, layer), inputs, grads, names)
        counts.append(counter.get_total_flops())
    scores_again = 2 * inputs["z"].numel() * 11 if layer == "starting" and wanted != "output" else 0
    assert counts[0] == counts[1] + scores_again


@pytest.mark.parametrize("as_if", [None, 80, 90])
@pytest.mark.parametrize("layer", LAYERS)
def test_frozen_weights_cost_no_gradient_work(layer, as_if):
    inputs = make_inputs(Backend("cpu", "", torch.float32), layer)
    kernels = {}
    for name, wanted in {"frozen": ["z"], "learning": None}.items():
        with sidelong.record_kernels(as_if) as kernels[name]:
            results(layer, inputs, wanted)
    assert "unfold_gradients" in kernels["learning"]
    assert "unfold_gradients" not in kernels["frozen"]
    assert kernels["frozen"].count("matrix_product") < kernels["learning"].count("matrix_product")


def test_kernel_for_names_the_path(any_backend):
    module = sidelong.nn.Transition(24).to(any_backend.device)
    kernel = sidelong.kernel_for(sidelong.transition, any_backend.randn(3, 24), **module.arguments())
    assert kernel == ("rows" if any_backend.device == "cuda" else any_backend.kernel)


@pytest.mark.large
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layer", ["outgoing", "starting", "swiglu", "bias"])
def test_past_2_to_the_31_elements(gpu, layer, inplace):
    """The last rows of the result need only their own rows of z, and b or the bias."""
    inputs = make_inputs(gpu, layer, n=1, width=128, batch=(1,), heads=4)
    inputs.pop("mask", None)
    z = inputs["z"] = torch.randn(1, 4200, 4200, 128, device="cuda", dtype=gpu.dtype)
    w = {name: x.double() for name, x in inputs.items() if name != "z"}

    def project(x, *names):
        x = torch.nn.functional.layer_norm(
            x.double(), (128,), w.get("norm", w.get("norm_in")), w.get("norm.bias", w.get("norm_in.bias"))
        )
        return [x @ w[name].T for name in names]

    def gated(x, side):
        values, gates = project(x, side, f"{side}_gate")
        return values * gates.sigmoid()

    last = z[0, -2:]
    if layer == "outgoing":
        y = torch.cat([torch.einsum("ikc,jkc->ijc", gated(last, "a"), gated(rows, "b")) for rows in z[0].split(200)], 1)
        normed = torch.nn.functional.layer_norm(y, (128,), w["norm_out"], w["norm_out.bias"])
        exact = normed @ w["output"].T * project(last, "output_gate")[0].sigmoid()
    elif layer == "starting":
        bias = torch.cat([project(rows, "pair_bias")[0] for rows in z[0].split(200)]).permute(2, 0, 1)
        q, k, v, g = (x.unflatten(-1, (4, 32)).transpose(1, 2) for x in project(last, "query", "key", "value", "gate"))
        exact = sidelong.reference.pair_attention(q, k, v, bias, gate=g).transpose(1, 2).flatten(2) @ w["output"].T
    else:
        exact = run(sidelong.reference, layer, **w, z=last.double())

    if layer == "bias":
        assert_near([run(sidelong, layer, **inputs)[0, :, -2:]], [exact])
    else:
        exact = exact + last if inplace else exact
        assert_near([run(sidelong, layer, **inputs, inplace=inplace)[0, -2:]], [exact])
