"""Each architecture of Transformers, split along each axis, trains as in one process or refuses."""

import copy
import re
import warnings
from contextlib import closing

import peft
import pytest
import torch
import transformers

import shoal
from shoal import ConfigError, ShoalError
from shoal.parallel import chunked_loss
from tests.support import architectures, families, ranks, small_models
from tests.support.architectures import build
from tests.support.families import degrees

TEXT = torch.utils.data.default_collate(families.samples(3)) | {"use_cache": False}
ROUTED = TEXT | {"output_router_logits": True}
IMAGES = {
    "pixel_values": torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)),
    "labels": torch.tensor([0, 1]),
}
# Its last two blocks use the keys and values of the first two.
GEMMA_4 = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
LLAMA_4 = {"floor_scale": 2, "attn_scale": 2.0}  # Its queries' temperature rises every two tokens.
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 40}


def t5(**options):
    return build("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1, **options)


def vit():
    return build("vit", transformers.AutoModelForImageClassification, image_size=8, patch_size=4)


def with_copies(model, modules, **options):
    options |= {"target_modules": ["v_proj"], "modules_to_save": modules}
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))


def start(model, **settings):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    return shoal.Engine(model, optimizer, shoal.Config(**settings))


def compare(model, batch=TEXT, **settings):
    """Takes a step, and returns the shapes of this rank's parameters."""
    plain, before, outputs = copy.deepcopy(model), copy.deepcopy(model.state_dict()), []

    def loss_of(batch):
        outputs.append(model(**batch))
        return outputs[-1].loss

    with closing(start(model, **settings)) as engine:
        shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
        if "pipeline_parallel" in settings:
            engine.forward_backward([batch], loss_of)
        else:
            engine.backward(loss_of(batch))
        loss, after = engine.step().loss, dict(engine.state_dict())
    (wanted := plain(**batch)).loss.backward()
    torch.optim.SGD(plain.parameters(), 1.0).step()
    assert loss == pytest.approx(wanted.loss.item(), rel=1e-5)
    for key in {"aux_loss", "router_logits"} & wanted.keys() if outputs else ():
        torch.testing.assert_close(outputs[0][key], wanted[key], rtol=1e-4, atol=1e-4)
    for name, value in plain.state_dict().items():
        error, change = ((each[name] - value).float().norm() for each in (after, before))
        assert error <= 1e-3 * change + 2e-6, f"{name} is off by {error} in a step of {change}"
    return shapes


def follow_advice(error, make, batch=TEXT):
    advice = str(error).rpartition(". Use ")[2]
    assert re.findall(r"\w+_parallel|stage=3", advice) == ["pipeline_parallel", "stage=3"], error
    compare(make(), batch, pipeline_parallel=2)
    compare(make(), batch, stage=3, placement="partitioned")


def run(work, size=2):
    def quietly(rank):
        warnings.filterwarnings("ignore", module="transformers|peft")
        return work(rank)

    return ranks.run(quietly, size, 170)


@pytest.mark.medium
def test_sequence_parallelism_on_blocks_that_are_called_in_other_ways():
    def work(rank):
        warnings.filterwarnings("error", ".*loss of its own")
        for kind in ("deepseek_v2", "stablelm", "nemotron", "opt"):
            compare(build(kind), sequence_parallel=2)
        compare(build("gemma4_text", **GEMMA_4), sequence_parallel=2)
        compare(build("gemma4"), sequence_parallel=2)
        compare(build("llama4_text", **LLAMA_4), sequence_parallel=2)
        (model := build("stablelm").train()).activation_checkpointing_enable()
        compare(model, sequence_parallel=2)

    run(work)


@pytest.mark.medium
def test_latent_attention_and_sinks_are_split_by_head():
    def work(rank):
        heads, attention = [2, 1, 1][rank], "model.layers.1.self_attn"
        for kind, options in [("deepseek_v3", {}), ("deepseek_v2", {"q_lora_rank": None})]:
            model = build(kind, attention_bias=True, qk_nope_head_dim=6, v_head_dim=10, **options)
            shapes = compare(model, tensor_parallel=3)
            assert shapes[f"{attention}.kv_b_proj.weight"] == (heads * 16, 8)
            assert shapes[f"{attention}.o_proj.weight"] == (32, heads * 10)
        compare(small_models.with_lora(build("deepseek_v3")), tensor_parallel=3)
        shapes = compare(families.build("gpt_oss", **GPT_OSS), tensor_parallel=3)
        assert shapes[f"{attention}.sinks"] == ([4, 4, 2][rank],)
        assert shapes["model.layers.1.mlp.experts.down_proj"] == (4, [16, 16, 8][rank], 40)

    run(work, 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("pair", ["tensor sequence", "tensor pipeline", "sequence pipeline"])
def test_two_axes_together(pair):
    def work(rank):
        for kind in ("deepseek_v3", "gpt_oss", "llama4_text"):
            compare(build(kind), ROUTED, **{f"{axis}_parallel": 2 for axis in pair.split()})

    run(work, 4)


@pytest.mark.medium
def test_an_adapters_dropout_on_the_latent_layer_is_the_same_on_all_ranks():
    def work(rank):
        config = peft.LoraConfig(
            target_modules=["kv_a_proj_with_mqa"], lora_dropout=0.5, init_lora_weights=False
        )
        model, seen = peft.get_peft_model(build("deepseek_v3"), config).train(), []
        for name, module in model.named_modules():
            if name.endswith("kv_a_layernorm"):
                module.register_forward_hook(lambda _, __, output: seen.append(output.detach()))
        with closing(start(model, tensor_parallel=2)):
            model(**TEXT)
        return torch.stack(seen)

    torch.testing.assert_close(*run(work))


@pytest.mark.medium
def test_tensor_parallelism_splits_the_copies_that_peft_trains():
    def work(rank):
        def rows(modules, name, **options):
            shapes = compare(with_copies(build("llama", **options), modules), tensor_parallel=2)
            return {shape[0] for key, shape in shapes.items() if key.endswith(name)}

        copied = "modules_to_save.default"
        for is_tied in (False, True):
            name = f"lm_head.{copied}.weight"
            assert rows(["embed_tokens", "lm_head"], name, tie_word_embeddings=is_tied) == {150}
        layers = ["gate_proj", "down_proj", "o_proj"]
        assert rows(layers, f"gate_proj.{copied}.weight", mlp_bias=True) == {24}
        assert rows(["mlp"], f"{copied}.up_proj.weight") == {24}
        compare(with_copies(build("qwen3"), ["q_norm", "k_proj"]), tensor_parallel=2)

        plain = with_copies(build("llama"), ["lm_head", "down_proj"])
        engine = start(model := copy.deepcopy(plain), tensor_parallel=2)
        with closing(engine), model.disable_adapter(), plain.disable_adapter():
            families.assert_close(*map(architectures.logits, (model, plain)))

    run(work)


@pytest.mark.medium
def test_tensor_parallelism_on_other_layouts():
    def work(rank):
        compare(t5(feed_forward_proj="gated-gelu"), tensor_parallel=2)
        compare(build("gemma4_text", **GEMMA_4), tensor_parallel=2)
        for kind in ("opt", "llama4_text"):
            compare(build(kind), tensor_parallel=2)

    run(work)


@pytest.mark.sweep(ci_stride=4)
@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "opt", "llama4_text"])
def test_generation_under_tensor_parallelism(kind):
    run(lambda _: architectures.check_samples(start(build(kind), tensor_parallel=2), build(kind)))


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=8)
@pytest.mark.parametrize("pair", [(2, 1, 2), (2, 1, 1), (1, 1, 4), (1, 1, 2)], ids=str)
def test_experts_with_lora_or_biases(pair, placement):
    def work(rank):
        weights = ["experts.gate_up_proj", "experts.down_proj"]
        for kind in ("qwen2_moe", "aria_text"):  # The second has transposed weights.
            config = peft.LoraConfig(
                r=3, target_modules=["v_proj"], target_parameters=weights, init_lora_weights=False
            )
            shapes = compare(peft.get_peft_model(build(kind), config), **degrees(*pair))
            assert any("experts.lora_A" in name for name in shapes)
        compare(build("gpt_oss"), **degrees(*pair))

    run(work, pair[0] * pair[2])


@pytest.mark.medium
def test_a_refusal_recommends_splits_that_work():
    cases = [
        (lambda: build("mamba"), TEXT, "sequence_parallel"),
        (lambda: build("rwkv").train(), TEXT, "sequence_parallel"),
        (vit, IMAGES, "sequence_parallel"),
        (t5, TEXT, "sequence_parallel"),
        (lambda: build("mamba"), TEXT, "tensor_parallel"),
        (lambda: build("llama4_text"), TEXT, "expert_parallel"),
        (lambda: build("opt"), TEXT, "expert_parallel"),
    ]

    def work(rank):
        for make, batch, axis in cases:
            with pytest.raises(ConfigError) as refusal:
                start(make(), **{axis: 2})
            follow_advice(refusal.value, make, batch)

    run(work)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("pair", [(1, 3, 1), (1, 2, 2)], ids=str)
def test_a_routers_loss_under_sequence_parallelism(pair, placement):
    def work(rank):
        chunked_loss.CHUNK = 1000
        unpadded = {key: value for key, value in ROUTED.items() if key != "attention_mask"}
        for kind, batch in [("mixtral", ROUTED), ("qwen2_moe", unpadded)]:
            model = families.build(kind, router_aux_loss_coef=2.0)
            if kind == "mixtral":
                model.activation_checkpointing_enable()
            compare(model, batch, **degrees(*pair))

        plain = families.build("qwen3_moe", output_router_logits=True)
        inputs = {"input_ids": TEXT["input_ids"], "use_cache": False, "return_dict": False}
        with closing(start(model := copy.deepcopy(plain), **degrees(*pair))), torch.no_grad():
            families.assert_close(model.model(**inputs), plain.model(**inputs))

    run(work, pair[1])


@pytest.mark.exhaustive
def test_a_routers_loss_with_dummy_passes_between_sequence_groups():
    def work(rank, **settings):
        model = families.build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
        return families.take_steps(*families.start(model, **settings))

    split = run(lambda rank: work(rank, **degrees(1, 2, 4)), 4)
    families.assert_close(split[0], run(work, 1)[0])


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("axis", ["tensor", "sequence", "expert", "pipeline"])
@pytest.mark.parametrize("first", range(0, len(architectures.CAUSAL), 10))
def test_every_architecture(first, axis):
    expected = "pipeline_parallel|at most"
    if axis == "pipeline":  # In eval mode, RWKV rescales its blocks' weights from outside them.
        expected = "'rwkv.blocks.* is on another pipeline stage"

    def work(rank):
        warnings.filterwarnings("ignore", ".*loss of its own")
        for kind in architectures.CAUSAL[first : first + 10]:
            try:
                is_routed = hasattr((model := build(kind)).config, "output_router_logits")
                copy.deepcopy(model)(**(batch := ROUTED if is_routed else TEXT)).loss.backward()
            except Exception:  # It does not run in one process either.
                continue
            try:
                compare(model, batch, **{f"{axis}_parallel": 2})
            except ShoalError as error:
                assert re.search(expected, str(error)), f"{kind}: {error}"
            except Exception as error:
                error.add_note(kind)
                raise

    run(work)
