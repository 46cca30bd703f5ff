"""Decoding by a graph over a static cache, beside Transformers' own."""

import pytest
import torch
from accelerate.utils import convert_to_fp32

from shoal.generation import static_decoding
from shoal.hf.fusion.autocast import AutocastForward
from shoal.kernels.graph import Graph
from tests.support import architectures, fused

TOKENS = 12
OPTIONS = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 1}
OPTIONS |= {"return_dict_in_generate": True, "output_logits": True, "use_cache": True}
PROMPTS = {key: value for key, value in fused.batch("left").items() if key != "labels"}


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    return graphs


def generate(model, prompts=PROMPTS, **options):
    torch.manual_seed(0)
    with torch.no_grad(), static_decoding.decoding_statically(model, TOKENS):
        return model.generate(**prompts | OPTIONS | options)


def check(plain, model, prompts=PROMPTS, **options):
    ours, theirs = (generate(each, prompts, **options) for each in (model, plain))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
    return ours, theirs


def test_a_compiled_model_decodes_by_the_graph_too(replays):
    plain, model, _ = fused.twins("llama")
    model.compile(backend="eager", fullgraph=True)
    check(plain, model)
    assert len(replays) == TOKENS - 2


@pytest.mark.medium
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "phi3", "mixtral", "gpt2"])
def test_a_graph_gives_transformers_logits_and_cache(family, replays):
    plain, model, _ = fused.twins(family)
    ours, theirs = check(plain, model, do_sample=True)
    assert len(replays) == TOKENS - 2  # The prefill gives one, and the recording another.
    for a, b in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert type(a) is type(b) and a.get_seq_length() == b.get_seq_length()
        torch.testing.assert_close((a.keys[0], a.values[0]), (b.keys[0], b.values[0]))


def test_the_cache_grows_from_a_prompt_of_one_token(replays, monkeypatch):
    monkeypatch.setattr(static_decoding, "MOST_ROOM", 3)
    check(*fused.twins("mistral")[:2], {"input_ids": torch.tensor([[7]])})
    assert len(set(replays)) == 3


GAPS = PROMPTS["attention_mask"].index_fill(1, torch.tensor([15]), 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "its cache or its inputs changed between tokens"),
        ({"attention_mask": GAPS}, "its mask has gaps"),
        ({"output_hidden_states": True}, "it was given output_hidden_states"),
    ],
)
def test_what_a_graph_cannot_do_is_done_without(options, cause):
    plain, model, fusion = fused.twins("llama")
    check(plain, model, **options)
    assert f"it decoded without a graph, as {cause}" in fused.reasons(fusion)


def test_guidance_and_lookups_call_the_model_in_other_ways():
    plain, model, _ = fused.twins("llama")
    prompt = {"input_ids": torch.tensor([[5, 6, 7, 5, 6]])}
    check(plain, model, prompt, guidance_scale=2.0)
    check(plain, model, prompt, prompt_lookup_num_tokens=2)


def test_a_rotary_table_that_follows_the_length_is_not_replayed():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    plain, model, fusion = fused.twins("llama", rope_parameters=rope, max_position_embeddings=24)
    check(plain, model)
    assert any("its code reads values" in reason for reason in fused.reasons(fusion))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_log_probabilities_equal_those_of_the_training_pass(dtype, bound):
    fused.fuse(model := fused.build("qwen3").to(dtype))
    output = generate(model, {"input_ids": PROMPTS["input_ids"]}, do_sample=True)
    trained = model(output.sequences).logits[:, -TOKENS - 1 : -1].float()
    difference = torch.stack(output.logits, 1).log_softmax(-1) - trained.log_softmax(-1)
    assert difference.abs().max() < bound


@pytest.mark.medium
@pytest.mark.parametrize("kind", architectures.CAUSAL)
@pytest.mark.sweep(ci_stride=5)
def test_every_architecture(kind):
    try:
        expected = generate(model := architectures.build(kind), max_new_tokens=4)
    except Exception as error:
        pytest.skip(f"it does not run unfused: {type(error).__name__}")
    fused.fuse(model)
    found = generate(model, max_new_tokens=4)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_inference_mode(family, replays):
    plain, model, _ = fused.twins(family)
    with torch.inference_mode():
        check(plain, model)
    assert len(replays) == TOKENS - 2 or family == "gpt_oss"


def test_accelerates_mixed_precision(replays):
    model = fused.build("llama")
    model.forward = AutocastForward(model.forward, torch.autocast("cpu"), convert_to_fp32)
    fused.fuse(model)
    found = generate(model)
    assert len(replays) == TOKENS - 2
    torch.testing.assert_close(found.logits, model.generate(**PROMPTS | OPTIONS).logits)


def test_a_scripts_own_module_runs_for_each_token(replays):
    class Own(torch.nn.Identity):
        def forward(self, x):
            return x

    fused.fuse(model := fused.build("llama"))
    model.model.norm = Own()
    generate(model)
    assert not replays
