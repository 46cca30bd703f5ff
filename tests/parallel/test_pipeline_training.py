"""Pipelines against plain PyTorch, and against the bits of the unsplit run."""

import functools
import warnings

import pytest
import torch

from tests.support import groups, pipelines, ranks, toys
from tests.support.pipelines import Case, assert_close, assert_identical, family


def freeze_start(model):
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[:3].requires_grad_(False)


def recompute(model):
    model.activation_checkpointing_enable()


MODELS = {
    "llama": family("llama", tie_word_embeddings=False),
    "qwen": family("qwen3"),
    "gpt2": family("gpt2", tie_word_embeddings=False),
    "mixtral": family("mixtral", output_router_logits=True, router_aux_loss_coef=0.5),
    "vit": Case(pipelines.VisionTransformer, pipelines.classify, pipelines.images()),
    "lora": family("mistral+lora"),
    "frozen": family("qwen2", prepare=freeze_start),
    "recomputed": family("qwen2", prepare=recompute),
    "tied llama": family("llama"),
    "tied gpt2": family("gpt2"),
}


@functools.cache
def with_torch(name):
    with warnings.catch_warnings(action="ignore"):
        return MODELS[name].with_torch()


@functools.cache
def unsplit():
    return ranks.run(lambda _: {name: case.with_shoal() for name, case in MODELS.items()}, 1)[0]


def compare(size, runs, same_bits=True):
    """`runs` are pairs of a model's name and settings."""
    is_simulated = bool(ranks.SIMULATED)

    def work(rank):
        if is_simulated:  # That device has no fused layers.
            warnings.filterwarnings("ignore", "The zero-bubble schedule")
        toys.shrink_thresholds()
        return [MODELS[name].with_shoal(**settings) for name, settings in runs]

    per_rank = groups.run(work, size) if isinstance(size, str) else ranks.run(work, size, 240)
    for (name, settings), first, last in zip(runs, per_rank[0], per_rank[-1], strict=True):
        assert_close(first, with_torch(name), f"{name}, {settings}")
        assert_identical(last, first)
        if same_bits and "tied" not in name:
            assert_identical(first, unsplit()[name])


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_models_match_one_process(stages):
    compare(stages, [(name, {"pipeline_parallel": stages}) for name in MODELS])


SPLIT = [f"model.layers.{at}" for at in (1, 2, 3)]
SCHEDULES = [
    {"pipeline_schedule": "interleaved"},
    {"pipeline_schedule": "zero_bubble"},
    {"pipeline_schedule": "zero_bubble", "pipeline_split": SPLIT},
    {"pipeline_split": SPLIT[:1]},
]


@pytest.mark.medium
def test_every_schedule_has_the_same_bits():
    names = ["mixtral", "recomputed", "tied llama"]
    compare(2, [(name, each | {"pipeline_parallel": 2}) for name in names for each in SCHEDULES])


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("zero", [{}, {"placement": "partitioned"}], ids=str)
def test_with_zero_on_two_replicas(zero):
    """One replica has a micro-batch less than the other, and in the last step none."""
    runs = [("llama", each | zero | {"pipeline_parallel": 2}) for each in SCHEDULES[:3]]
    others = [{"stage": 0}, {"stage": 2}, {"replicas": 2}] if zero else [{"replicas": 2}]
    runs += [("tied llama", each | zero | {"pipeline_parallel": 2}) for each in others]
    compare(4, runs)


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("axis", ["tensor", "sequence", "expert"])
def test_with_another_axis(axis, placement):
    names = ["mixtral"] if axis == "expert" else ["tied llama", "mixtral"]
    settings = {"pipeline_parallel": 2, f"{axis}_parallel": 2}
    compare(4, [(name, settings) for name in names], same_bits=False)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_three_axes_on_eight_ranks():
    settings = {"pipeline_parallel": 2, "tensor_parallel": 2}
    runs = [("tied llama", settings | {"sequence_parallel": 2})]
    runs += [("mixtral", settings | {"expert_parallel": 2, "pipeline_schedule": "zero_bubble"})]
    compare(8, [*runs, ("qwen", settings | {"placement": "partitioned"})], same_bits=False)


@pytest.mark.slow
def test_a_stage_on_each_host():
    compare("0011", [(name, {"pipeline_parallel": 2}) for name in ("llama", "tied gpt2")])


@pytest.mark.medium
def test_dropout_and_mixed_precision_have_the_bits_of_the_unsplit_run():
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.2)
    dropping = family("gpt2", toys.adamw, tie_word_embeddings=False, **rates)

    def work(rank, **settings):
        warnings.filterwarnings("ignore", "The zero-bubble schedule")
        runs = [(dropping, "auto"), (MODELS["llama"], "bf16"), (MODELS["qwen"], "fp16")]
        return [case.with_shoal(precision=precision, **settings) for case, precision in runs]

    split = functools.partial(work, pipeline_parallel=2, pipeline_schedule="zero_bubble")
    for actual, expected in zip(ranks.run(split, 2)[0], ranks.run(work, 1)[0], strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
