"""Each objective of `shoal train`: against TRL or plain torch, and through a kill."""

import json
import statistics
from types import SimpleNamespace
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import trl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from shoal import ConfigError
from shoal.recipes.datasets.samples import Sample
from shoal.recipes.objectives.distill import Distillation
from shoal.recipes.objectives.rewards import Rewards
from shoal.recipes.objectives.rollouts import Rollout
from tests.support import ranks, small_models, templates, toys
from tests.support.recipes import attempt, metrics, refusal, train, write_lines

load = AutoModelForCausalLM.from_pretrained
REWARD = """
import random

def reward(completions, letter, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(c.isalpha() for c in text) / 4 for text, _ in zip(texts, letter)]

def noise(completions):
    return [random.random() / 100 for _ in completions]
"""


def message(role, content):
    return [{"role": role, "content": content}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("objectives"), templates.tokenizer("smollm2")
    for seed, name in enumerate(["model", "teacher"]):
        torch.manual_seed(seed)
        model = small_models.llama(len(tokenizer) + 3 * seed, initializer_range=0.02 + 0.2 * seed)
        model.config.max_position_embeddings = 256
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    asked = [message("system", "Be") + message("user", "Say " + "ab" * n) for n in range(6)]
    good, bad = ([message("assistant", word * (n + 1)) for n in range(6)] for word in ("ab", "x"))
    rows = {
        "sft": [{"messages": asked[n] + good[n]} for n in range(6)],
        "dpo": [{"prompt": asked[n], "chosen": good[n], "rejected": bad[5 - n]} for n in range(6)],
        "prompts": [
            {"prompt": asked[n], "letter": "a", "answer": "ab" * (n + 1)} for n in range(6)
        ],
    }
    for name, each in rows.items():
        write_lines(folder / f"{name}.jsonl", each)
    (folder / "reward.py").write_text(REWARD)
    return folder


def command(folder, objective):
    rewards = ["--reward", folder / "reward.py", f"{folder}/reward.py:noise"]
    own = {
        "grpo": [*rewards, "--group-size", 4],
        "distill": ["--teacher", folder / "teacher"],
        "self": ["--objective", "distill"],
    }
    sampling = ["--max-new-tokens", 4, *own[objective]] if objective in own else []
    data = folder / f"{'prompts' if sampling else objective}.jsonl"
    model = folder / ("teacher" if objective == "self" else "model")
    return ["--model", model, "--data", data, "--batch-size", 6, "--threads", 1, *sampling]


def train_with_trl(folder, objective):
    kind, lines = objective.upper(), (folder / f"{objective}.jsonl").read_text().splitlines()
    settings = {"assistant_only_loss": True} if objective == "sft" else {}
    config = getattr(trl, f"{kind}Config")(
        folder / "trl",
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=6,
        max_steps=10,
        learning_rate=1e-3,
        lr_scheduler_type="linear",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, lines)))
    trainer = getattr(trl, f"{kind}Trainer")(str(folder / "model"), args=config, train_dataset=rows)
    trainer.train()
    return trainer.state.log_history[:10]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_ten_steps_have_the_losses_of_trl_packed_or_not(folder, tmp_path, objective):
    theirs = train_with_trl(folder, objective)
    options = [*command(folder, objective), "--steps", 10, "--lr", 1e-3, "--schedule", "linear"]
    options += ["--warmup-steps", 0, "--weight-decay", 0, "--output", tmp_path]
    for layout in (["-n", 2], ["--no-pack", "--micro-batch-size", 4, "-n", 1]):
        assert f"by {objective} on" in train(*options, *layout)
        for name in ("loss", "grad_norm"):
            ours = [line[name] for line in metrics(tmp_path)]
            assert ours == pytest.approx([line[name] for line in theirs], rel=1e-4)
    assert theirs[-1]["loss"] < theirs[0]["loss"] - 0.2


def mean_of(lines, name):
    return statistics.mean(line[name] for line in lines)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_reward_of_grpo_rises(folder, tmp_path):
    options = [*command(folder, "grpo"), "--eval-data", folder / "prompts.jsonl", "--beta", 0.01]
    train(*options, "--steps", 25, "--lr", 0.02, "-n", 2, "--output", tmp_path)
    lines = metrics(tmp_path)
    assert mean_of(lines[:2], "reward") < 0.35 and mean_of(lines[-3:], "reward") > 0.8
    assert lines[-1]["eval_reward"] == -lines[-1]["eval_loss"] > 0.8


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("objective", ["distill", "self"])
def test_the_divergence_of_distillation_falls(folder, tmp_path, objective):
    train(*command(folder, objective), "--steps", 40, "--lr", 0.01, "-n", 2, "--output", tmp_path)
    lines = metrics(tmp_path)
    assert mean_of(lines[-5:], "loss") < 0.7 * mean_of(lines[:2], "loss")


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo", "distill"])
def test_a_killed_run_resumes_on_other_ranks_with_the_same_bits(folder, tmp_path, objective):
    options = [*command(folder, objective), "--steps", 6, "--batch-size", 4, "--lr", 0.01]
    train(*options, "-n", 1, "--output", whole := tmp_path / "whole")
    options += ["--save-every", 3, "--output", resumed := tmp_path / "resumed"]
    assert attempt(*options, "-n", 2, killed_at=5).code
    assert "Resuming from step 3" in train(*options, "-n", 3)
    toys.assert_same_tensors(*(load_file(each / "model.safetensors") for each in (resumed, whole)))
    assert [x["loss"] for x in metrics(resumed)] == [x["loss"] for x in metrics(whole)]


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("layout", ["stage 3", "tensor", "sequence", "pipeline"])
@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill", "self"])
def test_other_layouts_of_the_model_give_the_same_losses(folder, tmp_path, objective, layout):
    (config := tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    options = [*command(folder, objective), "--steps", 3, "--lr", 1e-3, "--micro-batch-size", 2]
    options += ["--lora-rank", 2] * (objective in ("dpo", "self"))
    train(*options, "-n", 1, "--output", tmp_path / "one")
    split = ["--config", config] if layout == "stage 3" else [f"--{layout}-parallel", 2]
    with mock.patch.dict(ranks.AUTOMATIC, placement="partitioned"):
        train(*options, *split, "--activation-checkpointing", "-n", 2, "--output", tmp_path / "two")
    one, two = ([x["loss"] for x in metrics(tmp_path / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3, abs=1e-6) and one[0] != one[2]


RECORDER = """
import json

def reward(prompts, completion_ids):
    with open(__file__ + ".seen", "a") as file:
        print(json.dumps([prompts, completion_ids]), file=file)
    return [sum(tokens) % 5 for tokens in completion_ids]
"""


@pytest.mark.slow
def test_a_step_of_grpo_has_the_gradient_of_the_formula(folder, tmp_path):
    (reward := tmp_path / "reward.py").write_text(RECORDER)
    options = ["--model", folder / "teacher", "--data", folder / "prompts.jsonl", "-n", 1]
    options += ["--reward", reward, "--max-new-tokens", 30, "--temperature", 1.5, "--steps", 1]
    train(*options, "--output", tmp_path / "out")
    model, tokenizer, terms = load(folder / "teacher"), templates.tokenizer("smollm2"), []
    for prompts, completions in map(json.loads, (tmp_path / "reward.py.seen").open()):
        rewards = torch.tensor([float(sum(tokens) % 5) for tokens in completions])
        prompt = tokenizer.apply_chat_template(prompts[0], add_generation_prompt=True).input_ids
        for tokens, score in zip(completions, rewards, strict=True):
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / 1.5
            chances = logits.log_softmax(1)[range(len(tokens)), tokens]
            terms.append(-chances * (score - rewards.mean()) / (rewards.std() + 1e-4))
    assert len(terms) == 48 and len(set(map(len, terms))) > 1
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert metrics(tmp_path / "out")[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize(("name", "beta"), [("forward-kl", 0), ("jsd", 0.5), ("reverse-kl", 1)])
def test_divergences(name, beta):
    student, teacher = torch.randn(2, 3, 7)
    p, q = (torch.distributions.Categorical(logits=each / 2) for each in (student, teacher))
    middle, kl = (
        torch.distributions.Categorical((p.probs + q.probs) / 2),
        torch.distributions.kl_divergence,
    )
    expected = {0: kl(q, p), 0.5: (kl(p, middle) + kl(q, middle)) / 2, 1: kl(p, q)}[beta]
    objective = SimpleNamespace(recipe=SimpleNamespace(divergence=name, temperature=2))
    torch.testing.assert_close(Distillation._divergence(objective, student, teacher), expected)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def score(): pass", "has no function 'reward'. It has 'score'"),
        ("def reward(completions, solution): pass", "missing a required argument: 'solution'"),
        ("import nowhere", "fails as it loads: ModuleNotFoundError"),
    ],
)
def test_a_reward_function_is_checked_before_any_rank_starts(folder, tmp_path, code, words):
    (tmp_path / "reward.py").write_text(code)
    options = [*command(folder, "sft"), "--reward", tmp_path / "reward.py", "--max-new-tokens", 4]
    assert words in refusal(*options, "--output", tmp_path / "out")


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("1.0", "a list with a number for each of its 2"),
        ("[1, float('nan')]", "gave nan for a completion of a.jsonl:4"),
        ("[1, None]", "No --reward gave a number for a completion of a.jsonl:4"),
    ],
)
def test_a_reward_that_is_no_number_is_named(tmp_path, result, words):
    (path := tmp_path / "reward.py").write_text(f"async def reward(completions): return {result}")
    sample = Sample([], [], {"prompt": "a", "columns": {}}, "a.jsonl:4")
    with pytest.raises(ConfigError, match=words):
        Rewards([str(path)], small_models.byte_tokenizer()).score(
            [Rollout(sample, np.array([5]))] * 2
        )


SAME_LOOP = """
import asyncio
loops = set()

async def reward():
    loops.add(asyncio.get_running_loop())
    return [len(loops)]
"""
RISING = """
import itertools
calls = itertools.count()

def reward(prompts):
    return [next(calls)] * len(prompts)
"""


def test_an_async_reward_keeps_its_event_loop(tmp_path):
    (path := tmp_path / "reward.py").write_text(SAME_LOOP)
    rewards = Rewards([str(path)], small_models.byte_tokenizer())
    rollouts = [Rollout(Sample([], [], {"prompt": "a", "columns": {}}), np.array([5]))]
    assert rewards.score(rollouts) == rewards.score(rollouts) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("save_every", [0, 1], ids=["afresh", "resumed"])
def test_a_best_step_by_another_reward_is_not_kept(folder, tmp_path, save_every):
    options = [*command(folder, "sft"), "--reward", reward := tmp_path / "reward.py", "-n", 1]
    options += ["--max-new-tokens", 2, "--steps", 3, "--eval-samples", 1, "--eval-every", 1]
    options += ["--keep-best", "--save-every", save_every, "--output", tmp_path / "out"]
    reward.write_text("def reward(prompts): return [100] * len(prompts)")
    assert attempt(*options, killed_at=2).code
    reward.write_text(RISING)
    assert "Keeping step 3," in train(*options)


def test_distillation_needs_one_tokenizer_or_an_answer(folder, tmp_path):
    small_models.llama(257).save_pretrained(tmp_path)
    small_models.byte_tokenizer().save_pretrained(tmp_path)
    assert "another tokenizer" in refusal(*command(folder, "distill"), "--teacher", tmp_path)
    options = ["--model", folder / "model", "--objective", "distill", "--max-new-tokens", 4]
    said = refusal(*options, "--data", folder / "dpo.jsonl")
    assert "dpo.jsonl:1: " in said and "--columns answer=COLUMN" in said
    said = train(*options, "--data", folder / "sft.jsonl", "--preview")
    assert "the teacher's prompt" in said and "This answer is correct:\nab\n" in said
