"""Fused Hugging Face models on an accelerator: their results, and where the host waits."""

import re
from collections import Counter

import pytest
import torch
import transformers

from shoal import Offload
from tests.support import accelerator, ranks, small_models, toys


def build(name):
    """Gemma has two masks, which are additive, since its soft-capping needs eager attention."""
    kind = {"gemma": "gemma2", "lora": "llama"}.get(name, name)
    sizes = small_models.SIZES | {"vocab_size": toys.VOCABULARY, "num_hidden_layers": 6}
    extras = {"head_dim": 8, "sliding_window": 4, "attn_implementation": "eager"}
    config = transformers.AutoConfig.for_model(kind, **sizes, **extras if name == "gemma" else {})
    model = transformers.AutoModelForCausalLM.from_config(config)
    return small_models.with_lora(model) if name == "lora" else model


def samples(count, is_padded):
    rows = []
    for index, tokens in enumerate(toys.sentences(count, length=9)):
        mask = torch.arange(9) < 9 - is_padded * (1 + index % 4)
        labels = tokens.masked_fill(~mask, -100)
        rows.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})
    return rows


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("is_padded", [True, False])
@pytest.mark.parametrize("name", ["gemma", "llama", "lora", "mixtral"])
def test_the_host_waits_only_to_read_masks_and_labels(simulated, name, is_padded):
    def train(rank, **settings):
        accelerator.add_fused_kernels()
        toys.shrink_thresholds()
        model, engine = toys.start(lambda: build(name), **settings)
        for batch in engine.batches(samples(16, is_padded), 4, 2):
            for inputs in batch:
                with accelerator.synchronizations() as waits:
                    count = (inputs["labels"][:, 1:] >= 0).sum()
                    loss = model(**inputs, num_items_in_batch=count, use_cache=False).loss
                    engine.backward(loss, count)
            engine.step()
        return engine.state_dict(), waits, engine._fusion.report()[1]

    weights, waits, unfused = ranks.run(train, 2)[0]
    places = Counter(re.findall(r"(\w+)\.py", each)[-1] for each in waits)
    del places["rewriting"]  # Those are in Transformers' own code.
    masks = 2 if name == "gemma" else 1
    assert places <= Counter(causal_lm=1, masks=masks**2, padding=masks) and not unfused
    expected = ranks.run(lambda rank: train(rank, device="cpu", kernels="torch"), 1)[0][0]
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma", "lora", "mixtral"])
def test_checkpointing_offload_logits_and_generation(simulated, name):
    def run(rank, **settings):
        accelerator.add_fused_kernels()
        toys.shrink_thresholds()
        model, engine = toys.start(lambda: build(name), **settings)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        for batch in engine.batches(samples(16, True), 4, 2):
            for inputs in batch:
                engine.backward(model(**inputs, use_cache=False).loss)
            engine.step()
        (inputs,) = engine.eval_batches(samples(2, True) * engine.world_size, 2)
        logits = model(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1]
        model.eval()
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "samples": 2}
        tokens = engine.generate(inputs["input_ids"], inputs["attention_mask"].flip(1), **options)
        return engine.state_dict(), logits.detach(), tokens

    offload = Offload(optimizer="host", weights=True, activations=True)
    actual = ranks.run(lambda rank: run(rank, offload=offload), 2)[0]
    expected = ranks.run(lambda rank: run(rank, device="cpu", kernels="torch"), 1)[0]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
