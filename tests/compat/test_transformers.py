"""`attn_implementation="sidelong"` on small random models of each kind of attention, beside eager attention."""

import copy
import importlib

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.llama.modeling_llama import LlamaAttention

import sidelong
from sidelong.compat.transformers import _probe_pair_kernel, calls, install

LAYERS = 2
COMMON = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "num_hidden_layers": LAYERS}
GROUPED = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
CONFIGS = {
    "gpt2": {"n_embd": 64, "n_head": 4, "initializer_range": 0.2, "scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},  # has sinks
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 32, "num_heads": 4, "num_layers": LAYERS, "decoder_start_token_id": 0},
}


@pytest.fixture(autouse=True)
def installed():
    install()
    calls.clear()


def make_models(name, device, auto=None, **changes):
    """Ours and the eager one, with the same weights."""
    config = AutoConfig.for_model(name, **COMMON | CONFIGS.get(name, {}) | changes)
    auto = auto or (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM)
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=each, experts_implementation="eager")
        for each in ("sidelong", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours.to(device).eval(), eager.to(device).eval()


def make_batch(device, padded=True, length=12):
    """Padded on the left."""
    pads = torch.tensor([[0], [3], [7]]) * padded
    mask = (torch.arange(length) >= pads).long()
    return {"input_ids": (torch.randint(2, 99, mask.shape) * mask).to(device), "attention_mask": mask.to(device)}


def with_labels(batch):
    """No loss on padding, nor on what it predicts."""
    counted = batch["attention_mask"] * batch["attention_mask"].roll(1, 1)
    return batch | {"labels": batch["input_ids"].masked_fill(counted == 0, -100)}


def loss_and_gradients(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(**with_labels(batch), use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters()}


def assert_close(ours, eager):
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_generation(each_device, name, padded, cache):
    batch = make_batch(each_device.device, padded)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, eager = (
        model.generate(**batch, **options, cache_implementation=cache)
        for model in make_models(name, each_device.device)
    )
    assert_close(ours.logits, eager.logits)
    assert calls.total() == (LAYERS + 6 * 2 * LAYERS if name == "t5" else 6 * LAYERS)


def test_several_tokens_after_a_cache(each_device):
    tokens = make_batch(each_device.device, padded=False)["input_ids"]
    ours, eager = make_models("llama", each_device.device)
    rest = ours.generate(
        tokens, prefill_chunk_size=7, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    assert_close(rest.logits[0], eager(tokens).logits[:, -1])
    assert calls == {"softmax": 2 * LAYERS}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_gradients(each_device, name, padded):
    batch = make_batch(each_device.device, padded)
    assert_close(*(loss_and_gradients(model, batch) for model in make_models(name, each_device.device)))
    assert calls.total() == (3 * LAYERS if name == "t5" else LAYERS)


@pytest.mark.parametrize(("name", "rate"), [("llama", "attention_dropout"), ("t5", "dropout_rate")])
def test_dropout_drops_what_eager_drops(each_device, name, rate):
    batch = make_batch(each_device.device)
    ours, eager = make_models(name, each_device.device, **{rate: 0.3})
    dropped = loss_and_gradients(ours.train(), batch)
    assert_close(dropped, loss_and_gradients(eager.train(), batch))
    assert list(calls) == ["softmax"]
    assert (dropped["loss"] - loss_and_gradients(ours.eval(), batch)["loss"]).abs() > 1e-3


@pytest.mark.parametrize(("name", "by_config"), [("gpt2", False), ("llama", False), ("t5", False), ("t5", True)])
def test_output_attentions(each_device, name, by_config):
    batch = make_batch(each_device.device) | ({} if by_config else {"output_attentions": True})
    ours, eager = (
        (model.encoder if name == "t5" else model)(**batch).attentions
        for model in make_models(name, each_device.device, output_attentions=by_config)
    )
    real = batch["attention_mask"][:, None, :, None]
    assert len(ours) == LAYERS
    assert_close([x * real for x in ours], [x * real for x in eager])


def test_shared_bias_goes_to_pair_attention_under_autocast(each_device):
    batch = make_batch(each_device.device, length=70)
    ours, eager = make_models("t5", each_device.device)
    exact = loss_and_gradients(eager, batch)
    with torch.autocast(each_device.device, torch.bfloat16):
        found = [loss_and_gradients(model, batch) for model in (ours, eager)]
    our_error, eager_error = (torch.cat([(x[name] - exact[name]).flatten() for name in exact]).norm() for x in found)
    assert our_error <= 2 * eager_error
    assert calls == {"pair_attention": 2 * LAYERS, "softmax": LAYERS}  # the decoder's own attention is causal


def test_the_kernel_is_probed_once_for_all_layers(each_device, monkeypatch):
    probes, kernel_for = [], sidelong.kernel_for
    monkeypatch.setattr(sidelong, "kernel_for", lambda *arguments: probes.append(1) or kernel_for(*arguments))
    _probe_pair_kernel.cache_clear()
    ours, _ = make_models("t5", each_device.device)
    with torch.autocast(each_device.device, torch.bfloat16):  # sm90 has no float32
        ours(**with_labels(make_batch(each_device.device)))
    assert calls["pair_attention"] > 1
    assert len(probes) == 1


def test_heads_too_wide_for_pair_attention_go_to_softmax(each_device):
    batch = make_batch(each_device.device)
    assert_close(*(model.encoder(**batch)[0] for model in make_models("t5", each_device.device, d_kv=136)))
    assert calls == {"softmax": LAYERS}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("name", "sizes"), [("bert", GROUPED), ("splinter", GROUPED)]
)  # with SDPA support, and without
def test_encoders(each_device, name, sizes, padded):
    batch = make_batch(each_device.device, padded)
    assert_close(*(model(**batch)[0] for model in make_models(name, each_device.device, AutoModel, **sizes)))
    assert calls == {"softmax": LAYERS}


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_mask_of_the_callers(each_device, name):
    batch = make_batch(each_device.device) | {"attention_mask": each_device.randn(3, 1, 12, 12, dtype=torch.float32)}
    models = make_models(name, each_device.device)
    assert_close(*((model.encoder if name == "t5" else model)(**batch)[0] for model in models))


def test_packed_sequences_stay_apart(each_device):
    tokens = make_batch(each_device.device)["input_ids"][:1]
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None].to(tokens.device)
    ours, eager = make_models("llama", each_device.device)
    assert_close(ours(tokens, position_ids=positions, use_cache=False).logits[:, 5:], eager(tokens[:, 5:]).logits)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_compiles_once_for_all_lengths(each_device, name):
    models = make_models(name, each_device.device, num_hidden_layers=1)
    ours, eager = (model.encoder if name == "t5" else model for model in models)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((12, "default"), (19, "fail_on_recompile")):
        batch = make_batch(each_device.device, length=length) | {"use_cache": False}
        real = batch["attention_mask"].bool()
        with torch.compiler.set_stance(stance), torch.no_grad():
            assert_close(compiled(**batch)[0][real], eager(**batch)[0][real])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"sinks": torch.zeros(1)}, "sinks must be None"),
        ({"indices": torch.zeros(1)}, "indices must be None"),
        ({"block_indices": torch.zeros(1)}, "block_indices must be None"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 12])}, "packed sequences must come with a mask"),
    ],
)
def test_unsupported_keywords(keywords, message):
    ours, _ = make_models("llama", "cpu")
    with pytest.raises(ValueError, match=message):
        ours(make_batch("cpu")["input_ids"][:1], **keywords)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=99, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="got BloomAttention, which computes attention itself"):
        AutoModel.from_config(config, attn_implementation="sidelong")(**make_batch("cpu"))


@pytest.mark.parametrize(("name", "layer"), [("git", "GitSelfAttention"), ("sam", "SamVisionAttention")])
def test_a_model_with_a_table_of_attention_layers_is_refused(name, layer):
    with torch.device("meta"), pytest.raises(ValueError, match=f"got {layer}, which computes attention itself"):
        AutoModel.from_config(AutoConfig.for_model(name), attn_implementation="sidelong")


def test_a_subclass_of_a_refused_config_is_refused():
    class Config(transformers.BloomConfig):
        pass

    config = Config(vocab_size=99, hidden_size=16, n_layer=1, n_head=2, attn_implementation="sidelong")
    with pytest.raises(ValueError, match="got BloomAttention, which computes attention itself"):
        transformers.BloomModel(config)(**make_batch("cpu"))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_model_that_drops_leading_queries(each_device, cache):
    """Gemma 4's layers that share keys and values run only on the tokens whose logits are kept."""
    sizes = GROUPED | {"num_hidden_layers": 4, "global_head_dim": 16, "num_kv_shared_layers": 2}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    models = make_models("gemma4_unified_text", each_device.device, **sizes)
    tokens = make_batch(each_device.device, padded=False)["input_ids"]
    assert_close(*(model(tokens, logits_to_keep=3).logits for model in models))
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    assert_close(*(model.generate(tokens, **options, cache_implementation=cache).logits for model in models))


def test_a_causal_layer_with_no_mask_takes_its_queries_for_the_last(each_device):
    attend, layer = transformers.AttentionInterface()["sidelong"], torch.nn.Module()
    q, k, v = each_device.randn(3, 2, 4, 12, 16, dtype=torch.float32)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    assert_close(attend(layer, q[:, :, -3:], k, v, None, is_causal=True)[0], expected[:, -3:])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_causal_mask_is_read_only_if_the_model_changed_it(each_device, monkeypatch, mode):
    given, softmax = [], sidelong.softmax
    monkeypatch.setattr(
        sidelong, "softmax", lambda x, **options: given.append(options["mask"]) or softmax(x, **options)
    )

    def show_the_first_four(_layer, _arguments, keywords):
        keywords["attention_mask"][..., :4] = 0

    models = make_models("llama", each_device.device)
    for model in models:
        model.model.layers[1].self_attn.register_forward_pre_hook(show_the_first_four, with_kwargs=True)
    tokens = make_batch(each_device.device, padded=False)["input_ids"]
    with mode():
        assert_close(*(model(tokens).logits for model in models))
    assert [mask is None for mask in given] == [True, False]


class OwnConfig(transformers.LlamaConfig):
    pass


class InheritedAttention(LlamaAttention):
    pass


class RewrittenAttention(LlamaAttention):
    """It calls no attention interface, and counts on eager attention's mask."""

    def forward(self, hidden_states, attention_mask, **_):
        weights = (hidden_states @ hidden_states.mT / 64 + attention_mask[:, 0]).softmax(-1)
        return self.o_proj(weights @ hidden_states), weights


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("config_class", [transformers.LlamaConfig, OwnConfig])
def test_a_users_subclasses(each_device, config_class, padded):
    batch, results = make_batch(each_device.device, padded), []
    for name in ("sidelong", "eager"):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config_class(**COMMON | GROUPED, attn_implementation=name))
        for index, kind in enumerate((InheritedAttention, RewrittenAttention)):
            model.model.layers[index].self_attn = kind(model.config, index)
        results.append(model.to(each_device.device)(**batch).logits[batch["attention_mask"].bool()])
    assert_close(*results)
    assert calls == {"softmax": 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [("gptj", {"rotary_dim": 8}), ("codegen", {"rotary_dim": 8}), ("gpt2", {"reorder_and_upcast_attn": True})],
)
def test_scores_are_float32_where_eagers_are(each_device, name, options, dtype):
    """Even the scaled scores pass float16's largest number, and differ between keys by less than 16 bits can hold."""
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("in this release the model computes attention itself, and is refused")
    model, _ = make_models(name, each_device.device, n_embd=64, n_head=4, **options)
    q, k, v = each_device.randn(3, 2, 4, 12, 16, dtype=dtype)
    q[..., 0] = k[..., 0] = 600
    mask = torch.zeros(2, 1, 12, 12, dtype=dtype, device=q.device)
    out, weights = transformers.AttentionInterface()["sidelong"](model.transformer.h[0].attn, q, k, v, mask)
    assert out.dtype == weights.dtype == dtype
    exact = (q.double() @ k.double().mT / 4).softmax(-1)
    assert (weights - exact).norm() < 0.05 * exact.norm()  # float32 holds these scores to about 0.03


def test_float16_scores_stay_finite_if_the_scaled_ones_are(each_device):
    q, k, v = each_device.randn(3, 2, 4, 12, 64, dtype=torch.float16)
    q[..., 0], k[..., 5, 0] = 400, 400
    out, _ = transformers.AttentionInterface()["sidelong"](torch.nn.Module(), q, k, v, None, scaling=0.1)
    assert torch.equal(out, v[:, None, :, 5].expand_as(out))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_float16_compiles(each_device, name):
    options = {"reorder_and_upcast_attn": True} if name == "gpt2" else {}
    model = make_models(name, each_device.device, num_hidden_layers=1, **options)[0].half()
    batch = make_batch(each_device.device, padded=False) | {"use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(compiled(**batch).logits, model(**batch).logits, rtol=0.01, atol=0.01)
