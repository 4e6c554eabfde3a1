"""`attn_implementation="sidelong"` on small random models of each kind of attention, beside eager attention."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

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
