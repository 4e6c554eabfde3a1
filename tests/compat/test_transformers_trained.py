"""Trained GPT-2 and T5-small, downloaded from the Hugging Face Hub, generate what they do with eager attention."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from sidelong.compat.transformers import calls, install

STEPS = 12


def generate(auto, name, prompts, padding_side):
    """Holds each kind of cache to eager attention's tokens and logits. Returns the texts."""
    install()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    options = {"max_new_tokens": STEPS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    eager = auto.from_pretrained(name, attn_implementation="eager").generate(**batch, **options)
    model = auto.from_pretrained(name, attn_implementation="sidelong")
    for cache in ("dynamic", "static"):
        calls.clear()
        ours = model.generate(**batch, **options, cache_implementation=cache)
        assert torch.equal(ours.sequences, eager.sequences)
        torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-4, atol=1e-4)
    return tokenizer.batch_decode(ours.sequences, skip_special_tokens=True)


@pytest.mark.download
def test_gpt2():
    prompts = ["One, two, three, four,", "The quick brown fox jumps over the lazy dog, and then it", "Proteins"]
    texts = generate(AutoModelForCausalLM, "openai-community/gpt2", prompts, "left")
    assert texts[0].startswith("One, two, three, four, five, six")
    assert calls == {"softmax": 12 * STEPS}


@pytest.mark.download
def test_t5_small():
    sentences = ["The house is wonderful.", "We walked along the river for an hour, and then we went home to eat."]
    prompts = [f"translate English to German: {sentence}" for sentence in sentences]
    texts = generate(AutoModelForSeq2SeqLM, "google-t5/t5-small", prompts, "right")
    assert texts[0] == "Das Haus ist wunderbar."
    assert calls == {"pair_attention": 6, "softmax": 2 * 6 * STEPS}
