"""Each model's own layers, from its released package. All but the ESMFolds need the `models` dependency group."""

import json
import sys
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sidelong.__main__ import main
from sidelong._cli.bench.model_blocks import MODELS, make_block, randomize
from sidelong._cli.measure import peak_bytes
from sidelong.compat import models
from sidelong.compat.models import _layers
from sidelong.compat.models._sites import Model, Site, fingerprint
from support.models import (
    Calls,
    assert_matches,
    check_layer,
    evaluate,
    installed,
    keep_relus_from_zero,
    left_to_model,
    needs,
    padding,
    some_models,
)

each_model = some_models(*MODELS)

# A block's five pair layers, and its single state's pair bias, attention and transition.
PASSES = dict.fromkeys(MODELS, 8) | {"esmfold2": 3}


@pytest.fixture
def device(model_device):
    return model_device


def check_block(model, device, lengths, options=None, patched_options=None, **settings):
    block, mask = make_block(model, device), padding(lengths, device)
    # Protenix's single attention takes no mask, so all of a padded sample's single state depends on the padding.
    single = mask * mask[:, -1:] if model == "protenix" and settings.get("train", True) else mask
    run = partial(block.run, mask=mask, **(options or {}))
    states, kept = block.make_states(*mask.shape, device), (single, mask[:, None] * mask[:, :, None])
    patched_run = partial(run, **(patched_options or {}))
    check_layer(model, block.module, run, states, kept, PASSES[model], patched_run=patched_run, **settings)


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_block_on_a_padded_batch(model, device, dtype):
    check_block(model, device, (150, 101) if device == "cuda" else (21, 14), dtype=dtype)


@each_model
@pytest.mark.parametrize("lengths", [(19,), (19, 11)])
def test_chunked_inference(model, device, lengths):
    options = {"chunk_size": 8} | ({"inplace_safe": True} if model in ("openfold3", "protenix") else {})
    check_block(model, device, lengths, options=options, train=False)


@needs("esmfold")
def test_chunking_a_batch_copies_no_bias(device):
    layer = resolve_name("transformers.models.esm.modeling_esmfold:EsmFoldTriangleAttention")(8, 8, 4).to(device)
    layer.linear.register_forward_hook(lambda *_: None)  # so that the layer is not fused, and does chunk
    z = torch.randn(2, 96, 96, 8, device=device)
    scores = 4 * 2 * 4 * 96**3
    with torch.no_grad():
        assert peak_bytes(lambda: layer(z, chunk_size=4), z.device) > scores
        with installed("esmfold"):
            assert peak_bytes(lambda: layer(z, chunk_size=4), z.device) < scores / 4


@pytest.mark.parametrize("lengths", [(9, 5), (19, 11)], ids=["short", "longer"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(model, {name: value}, marks=needs(model), id=f"{model}-{name}-{value}")
        for model, name, value in [
            ("boltz", "use_cuequiv_attn", True),
            ("openfold3", "use_deepspeed_evo_attention", True),
            ("openfold3", "use_lma", True),
            ("protenix", "triangle_attention", "cuequivariance"),
            ("protenix", "triangle_attention", "deepspeed"),
            ("protenix", "triangle_attention", "triattention"),
        ]
    ],
)
def test_any_length_and_any_choice_of_kernel(model, options, lengths):
    check_block(model, "cpu", lengths, patched_options=options, train=False)


@some_models("boltz", "boltzgen", "openfold3", "protenix")
def test_default_settings_need_no_cuequivariance(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", None)
    check_block(model, "cpu", (9, 5), patched_options=make_block(model, "cpu").shipped, train=False)


def padded_call(model, device, lengths=(13, 9)):
    """A block, and the other arguments of `evaluate`."""
    block, mask = make_block(model, device), padding(lengths, device)
    keep_relus_from_zero(block.module)
    single = mask * mask[:, -1:] if model == "protenix" else mask
    kept = single, mask[:, None] * mask[:, :, None]
    return block, partial(block.run, mask=mask), block.make_states(*mask.shape, device), kept


@each_model
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_step_with_dropout_has_the_same_gradients(model, device, reentrant):
    block, run, states, kept = padded_call(model, device)
    without_dropout, _ = evaluate(block.module, run, states, kept)
    block.module.train()
    for module in block.module.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.25  # ESMFold's is 0 by default
    step = partial(checkpoint, run, use_reentrant=reentrant)
    exact, _ = evaluate(block.module, step, states, kept)
    assert torch.equal(exact["output 1"], without_dropout["output 1"]) == (model == "esmfold2")  # which has none
    with installed(model):
        assert_matches(evaluate(block.module, step, states, kept)[0], exact)
    assert not left_to_model()


@some_models("boltz", "boltzgen")
def test_inference_with_random_numbers_that_are_zero(model, monkeypatch):
    """BoltzGen drops such rows even in inference, and Boltz 2.2.1 does not."""
    rand, rand_like = torch.rand, torch.rand_like
    monkeypatch.setattr(torch, "rand", lambda *a, **k: rand(*a, **k).round())
    monkeypatch.setattr(torch, "rand_like", lambda x: rand_like(x).round())
    check_block(model, "cpu", (9, 5), train=False)


@each_model
def test_inference_updates_pairs_in_place_and_spares_the_inputs(model, device, monkeypatch):
    monkeypatch.setattr(_layers, "LEAST_IN_PLACE_ON_GPU", 0)
    block, run, states, kept = padded_call(model, device, (40, 33))
    copies = [x.clone() for x in states]
    # Protenix's own command says that the inputs may be overwritten, but its default kernel does not do so.
    options = block.shipped | ({"inplace_safe": True} if model == "protenix" else {})
    in_place = []
    update = _layers.update
    monkeypatch.setattr(_layers, "update", lambda *a, **k: in_place.append(k.get("inplace")) or update(*a, **k))
    with torch.no_grad():
        exact = run(*states)
        with installed(model):
            ours = run(*states, **options)
    assert sum(map(bool, in_place)) == {"esmfold": 5, "esmfold2": 2}.get(model, 4)
    assert all(map(torch.equal, states, copies))
    assert_matches(*({i: x[kept[i].bool()] for i, x in enumerate(each)} for each in (ours, exact)))


class Adapted(torch.nn.Linear):
    """As low-rank adapters do, it keeps the `weight` of the layer that it stands for."""

    def forward(self, x):
        return super().forward(x).tanh()


@each_model
@pytest.mark.parametrize("change", ["hook", "class"])
def test_hooks_and_adapters_on_projections_still_run(model, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", None)
    block, run, states, kept = padded_call(model, "cpu")
    for linear in (each for each in block.module.modules() if isinstance(each, torch.nn.Linear)):
        if change == "hook":
            linear.register_forward_hook(lambda _, inputs, out: out.tanh())
        else:
            linear.__class__ = Adapted
    exact, _ = evaluate(block.module, run, states, kept, train=False)
    options = {} if model == "openfold3" else block.shipped  # its Triton kernels need a GPU
    with installed(model):
        ours, calls = evaluate(block.module, partial(run, **options), states, kept, train=False)
    assert_matches(ours, exact)
    assert calls == ({} if model == "esmfold2" else {"forward": 3})  # attention alone
    reason = "has hooks" if change == "hook" else "was replaced or wrapped"
    assert left_to_model()
    assert all(path.endswith(reason) for path in left_to_model())


@each_model
def test_each_layer_alone_is_fused(model, device):
    """A hook on a whole layer has the block call its layers, as a user's own block would."""
    block, run, states, kept = padded_call(model, device)
    updates = []
    layer = next(each for name, each in block.module.named_modules() if name.endswith("tri_mul_in"))
    layer.register_forward_hook(lambda _, inputs, out: updates.append(out[kept[1].bool()]))
    check_layer(model, block.module, run, states, kept, PASSES[model])
    torch.testing.assert_close(*updates, atol=1e-4, rtol=0)


def layer_of(path, device, *args, **kwargs):
    return randomize(resolve_name(path)(*args, **kwargs)).to(device)


def randn(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@needs("boltzgen")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["block", "pairs alone", "hooked"])
def test_boltzgen_miniformer(device, form, dtype):
    """With dropout. A hook on the multiplication has the block call its layers."""
    mask = padding((21, 14), device)
    pairs = mask[:, None] * mask[:, :, None]
    s, z = randn(device, (2, 21, 64), (2, 21, 21, 128))
    if form == "block":
        layer = layer_of("boltzgen.model.layers.miniformer:MiniformerLayer", device, 64, 128, 4, use_s_to_z=True)
        run, inputs, kept, passes = partial(layer, mask=mask, pair_mask=pairs), (s, z), (mask, pairs), 9
    else:
        layer = layer_of("boltzgen.model.layers.miniformer:MiniformerNoSeqLayer", device, 128, post_layer_norm=True)
        run, inputs, kept, passes = partial(layer, pair_mask=pairs), (z,), (pairs,), 5 if form == "hooked" else 6
    if form == "hooked":
        layer.triangular.register_forward_hook(lambda *_: None)
    check_layer("boltzgen", layer.train(), run, inputs, kept, passes, dtype)
    assert models.calls["Miniformer multiplication"] == 1


@needs("boltz")
@pytest.mark.parametrize("generation", [1, 2])
@pytest.mark.parametrize("keys", [20, 40], ids=["tokens", "windows"])
def test_boltz_diffusion_samples(device, generation, keys):
    def to_keys(x):
        return torch.cat([x, x.flip(1)], 1)[:, :keys]

    mask = padding((20, 13), device).repeat_interleave(3, 0)
    module = "attention" if generation == 1 else "attentionv2"
    layer = layer_of(f"boltz.model.layers.{module}:AttentionPairBias", device, 96, 16, 2)

    def run(s, z):
        if generation == 2:
            return layer(s, z, to_keys(mask), to_keys(s), multiplicity=3)
        step = partial(layer, mask=mask, multiplicity=3, to_keys=to_keys if keys > 20 else None, model_cache={})
        return step(step(s, z), None)

    check_layer("boltz", layer, run, randn(device, (6, 20, 96), (2, 20, keys, 16)), [mask], 4 - generation)


OPENFOLD3 = "openfold3.core.model.layers"


@needs("openfold3")
@pytest.mark.parametrize("atoms", [False, True], ids=["tokens", "atoms"])
def test_openfold3_diffusion_samples(device, atoms):
    name, windows = ("Cross", {"n_query": 8, "n_key": 16}) if atoms else ("Diffusion", {})
    layer = layer_of(f"{OPENFOLD3}.attention_pair_bias:{name}AttentionPairBias", device, *[32] * 4, 8, 16, 2, **windows)
    mask = padding((30, 13), device)[:, None]
    inputs = randn(device, (2, 5, 30, 32), (2, 1, 4, 8, 16, 8) if atoms else (2, 1, 30, 30, 8), (2, 5, 30, 32))
    check_layer("openfold3", layer, partial(layer, mask=mask), inputs, [mask.expand(2, 5, 30)], 1)


@needs("openfold3")
@pytest.mark.parametrize(
    ("options", "attentions"), [({}, 1), ({"chunk_size": 4}, 3), ({"_chunk_logits": 2, "_checkpoint_chunks": False}, 1)]
)
def test_openfold3_msa_rows(device, options, attentions):
    layer = layer_of(f"{OPENFOLD3}.msa:MSARowAttentionWithPairBias", device, 32, 16, 8, 4)
    mask = padding((20, 13), device)[:, None] * padding((3, 5), device)[:, :, None]
    inputs = randn(device, (2, 5, 20, 32), (2, 20, 20, 16))
    check_layer("openfold3", layer, partial(layer, mask=mask, **options), inputs, [mask], attentions)


@needs("openfold3")
@pytest.mark.parametrize("starting", [True, False])
@pytest.mark.parametrize("transpose_bias", [True, False])
def test_openfold3_templates(device, starting, transpose_bias):
    layer = layer_of(f"{OPENFOLD3}.triangular_attention:TriangleAttention", device, 64, 16, 4, starting)
    mask = padding((12, 7), device)
    mask = (mask[:, None] * mask[:, :, None])[:, None]
    run = partial(layer, mask=mask, transpose_bias=transpose_bias, chunk_size=8)
    check_layer("openfold3", layer, run, randn(device, (2, 3, 12, 12, 64)), [mask.expand(2, 3, 12, 12)], 1)


@needs("openfold3")
def test_openfold3_fused_projections_and_relu(device):
    path = "openfold3.core.model.latent.base_blocks:PairBlock"
    block = layer_of(path, device, 64, 32, 16, 4, "relu", 2, 0.25, fuse_projection_weights=True, inf=1e9)
    mask = padding((12, 7), device)
    mask = mask[:, None] * mask[:, :, None]
    check_layer("openfold3", block, partial(block, pair_mask=mask), randn(device, (2, 12, 12, 64)), [mask], 5)


@needs("protenix")
@pytest.mark.parametrize("efficient", [False, True])
@pytest.mark.parametrize(
    ("options", "attentions"),
    [({}, 2), ({"n_queries": 8, "n_keys": 16}, 1), ({"n_queries": 8, "n_keys": 16, "chunk_size": 25}, 2)],
    ids=["tokens", "atoms", "chunked atoms"],
)
def test_protenix_diffusion_samples(device, options, attentions, efficient):
    layer = layer_of("protenix.model.modules.transformer:AttentionPairBias", device, n_heads=2, c_a=32, c_s=32, c_z=8)
    layer.attention.use_efficient_implementation = efficient
    inputs = randn(device, (5, 30, 32), (5, 30, 32), (1, 4, 8, 16, 8) if options else (1, 30, 30, 8))
    check_layer("protenix", layer, partial(layer, **options), inputs, [torch.ones(5, 30, device=device)], attentions)


@needs("esmfold")
def test_esmfold_without_a_mask():
    block = make_block("esmfold", "cpu")
    kept = torch.ones(1, 7), torch.ones(1, 7, 7)
    check_layer("esmfold", block.module, block.run, block.make_states(1, 7, "cpu"), kept, 8, train=False)


@needs("esmfold")
def test_whole_esmfold_folds_alike(device):
    from transformers import EsmConfig, EsmForProteinFolding

    trunk = {"num_blocks": 2, "sequence_state_dim": 64, "pairwise_state_dim": 32, "max_recycles": 2}
    trunk["structure_module"] = {"sequence_dim": 32, "pairwise_dim": 16, "num_blocks": 1}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = EsmConfig(vocab_size=33, pad_token_id=1, is_folding_model=True, esmfold_config={"trunk": trunk}, **sizes)
    model, mask = randomize(EsmForProteinFolding(config)).to(device), padding((18, 11), device).long()
    residues = torch.randint(20, mask.shape, device=device)
    with torch.no_grad():
        before = model(residues, mask).positions
        with installed("esmfold"), Calls() as calls:
            after = model(residues, mask).positions
    assert calls.counts["forward"] == 2 * 2 * PASSES["esmfold"]
    torch.testing.assert_close(after[:, mask.bool()], before[:, mask.bool()], atol=1e-3, rtol=0)


@some_models("boltz", "esmfold")
def test_compiles_as_one_graph(model):
    _, run, states, kept = padded_call(model, "cpu")
    before = run(*states)[1]
    with installed(model):
        after = torch.compile(run, backend="aot_eager", fullgraph=True)(*states)[1]
    assert_matches({"z": after[kept[1].bool()]}, {"z": before[kept[1].bool()]})


@needs("esmfold")
def test_a_model_cast_to_float16(device):
    """Its mask of -1e9 is then -inf, which gives the model's own code NaN in a row of padding."""
    layer = layer_of("transformers.models.esm.modeling_esmfold:EsmFoldTriangleAttention", device, 32, 8, 4)
    (z,), mask = randn(device, (2, 12, 12, 32)), padding((12, 7), device)
    mask = mask[:, None] * mask[:, :, None]
    exact = layer(z, mask)
    with installed("esmfold"):
        torch.testing.assert_close(layer.half()(z.half(), mask.half()).float(), exact, atol=1e-2, rtol=0)


def functions_of(model):
    return [resolve_name(site.path) for site in models._MODELS[model].sites]


@each_model
def test_uninstall_restores_every_function(model):
    before = functions_of(model)
    with installed(model):
        models.install(model)
        assert functions_of(model) != before
    models.uninstall(model)
    assert functions_of(model) == before


@each_model
def test_a_changed_site_is_an_error_and_changes_nothing(model, monkeypatch):
    before = functions_of(model)
    for site in models._MODELS[model].sites:
        module, _, inner = site.path.partition(":")
        outer, _, name = inner.rpartition(".")
        with monkeypatch.context() as patch:
            patch.setattr(resolve_name(f"{module}:{outer}"), name, padding)
            with pytest.raises(RuntimeError, match=f"{site.path} has changed.*sidelong knows the layers of"):
                models.install(model)
        assert functions_of(model) == before


@pytest.mark.parametrize("path", ["json.moved:loads", "json:Renamed.decode", "json:renamed"])
def test_a_missing_site_is_an_error(path, monkeypatch):
    monkeypatch.setitem(models._MODELS, "boltz", Model("json", "1.0", [Site(path, "")]))
    with pytest.raises(RuntimeError, match=f"{path} is missing. sidelong knows the layers of json 1.0"):
        models.install("boltz")


def test_a_fingerprint_sees_code_and_not_prose():
    def scale(q, dim):
        return q / dim**0.5

    first = fingerprint(scale)

    def scale(q: torch.Tensor, dim: int) -> torch.Tensor:
        """Prose."""
        return q / (dim**0.5)  # and more

    assert fingerprint(scale) == first

    def scale(q, dim):
        return q / dim**0.25

    assert fingerprint(scale) != first


def test_bad_names_and_absent_packages(monkeypatch):
    for call in (models.install, models.uninstall):
        with pytest.raises(ValueError, match=r"model must be one of 'boltz', 'boltzgen', .* got 'alphafold'"):
            call("alphafold")
    monkeypatch.setitem(sys.modules, "boltz", None)
    with pytest.raises(ModuleNotFoundError, match="boltz"):
        models.install("boltz")
    with pytest.raises(SystemExit, match="these are missing: boltz"):
        main(["bench", "models", "--shapes", "boltz"])


def bench(tmp_path, device, shape):
    path = tmp_path / "results.json"
    main(["bench", "models", "--device", device, "--shapes", shape, "--repeats", "1", "--json", str(path)])
    return json.loads(path.read_text())["cases"][0]["contenders"]


@each_model
def test_bench_measures_beside_the_model_as_it_ships(model, device, tmp_path):
    before = functions_of(model)
    contenders = bench(tmp_path, device, f"{model}-24")
    assert list(contenders) == ["sidelong", "shipped"]
    ran = contenders.values() if device == "cpu" else [contenders["sidelong"]]  # a GPU's may need cuEquivariance
    assert all(passes["forward"]["peak_bytes"] < passes["both"]["peak_bytes"] for passes in ran)
    assert functions_of(model) == before


@needs("protenix")
def test_bench_times_a_whole_prediction_by_stage(tmp_path):
    contenders = bench(tmp_path, "cpu", "protenix-12+whole+blocks1+recycles1+steps6+samples1+rows3")
    ours, shipped = (contenders[name]["forward"] for name in ("sidelong", "shipped"))
    for result in (ours, shipped):
        assert list(result["stages"]) == ["pairformer", "msa", "diffusion", "confidence", "rest"]
        assert min(result["stages"].values()) > 0
    assert ours["calls"]["diffusion step, replayed"] == 4
    assert 0 < shipped["difference"] < 1e-5
    for shape in ("esmfold+whole", "boltz+steps2"):
        with pytest.raises(SystemExit, match=r"must have one of boltz, openfold3, protenix, and \+whole, got"):
            bench(tmp_path, "cpu", shape)


@needs("esmfold")
def test_bench_reports_running_out_of_memory_and_stops_at_a_wrong_result(tmp_path, monkeypatch, capsys):
    module = resolve_name("transformers.models.esm.modeling_esmfold")
    softmax = module.softmax_no_cast

    def too_large_to_train(scores, dim):
        if scores.requires_grad:
            raise torch.OutOfMemoryError
        return softmax(scores, dim)

    monkeypatch.setattr(module, "softmax_no_cast", too_large_to_train)
    contenders = bench(tmp_path, "cpu", "esmfold-8")
    assert ["ms" in each["both"] for each in contenders.values()] == [True, False]
    assert "shipped, both: out of memory" in capsys.readouterr().out

    monkeypatch.setattr(_layers, "update", lambda layer, z, *_, **__: z)
    with pytest.raises(SystemExit, match="was not timed"):
        bench(tmp_path, "cpu", "esmfold-8")
