"""TRL's trainers with the mixin on two ranks, against the stock ones on two ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file

import shoal
from shoal.compat import hf
from shoal.sharding.sharded_model import is_in_engine
from tests.support import ranks, small_models
from tests.support.trainers import run

pytestmark = pytest.mark.slow
WORDS = ["one", "two and", "three more", "four", "and five", "sixty six", "7", "the eighth"]
ROWS = {
    "SFT": [{"text": f"{a} {b}"} for a in WORDS for b in WORDS[:2]],
    "DPO": [
        {"prompt": a, "chosen": f" {b}", "rejected": b.upper()} for a in WORDS for b in WORDS[:2]
    ],
    "GRPO": [{"prompt": word} for word in WORDS],
}
SETTINGS = {
    "SFT": {},
    "DPO": {"sync_ref_model": True, "ref_model_sync_steps": 3},
    "GRPO": {"num_generations": 2, "max_completion_length": 6, "beta": 0.1},
}


def reward(completions, **_):
    return [float(sum(map(ord, each)) % 7) for each in completions]


def make_trainer(kind, is_ours, folder, settings=None, **options):
    import datasets
    import trl

    usual = {"learning_rate": 0.003, "adam_epsilon": 1e-4, "max_steps": 4, "save_steps": 2}
    usual |= {"per_device_train_batch_size": 2, "logging_steps": 1, "bf16": False, "use_cpu": True}
    usual |= SETTINGS[kind] | {"disable_tqdm": True, "ddp_backend": None if is_ours else "gloo"}
    args = getattr(trl, f"{kind}Config")(str(folder / str(is_ours)), **usual | (settings or {}))
    trainer = getattr(trl, f"{kind}Trainer")
    trainer = type("Ours", (hf.TrainerMixin, trainer), {}) if is_ours else trainer
    options |= {"reward_funcs": reward} if kind == "GRPO" else {}
    data = datasets.Dataset.from_list(ROWS[kind])
    return trainer(str(folder / "model"), args=args, train_dataset=data, **options)


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    tokenizer = small_models.byte_tokenizer()
    small_models.llama(len(tokenizer), eos_token_id=0).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path


def train(kind, is_ours, folder, resumes=False, **options):
    def work(rank):
        trainer = make_trainer(kind, is_ours, folder, **options)
        if is_ours and kind != "SFT":
            assert all(map(is_in_engine, trainer.ref_model.parameters()))
        trainer.train(str(folder / str(is_ours) / "checkpoint-2") if resumes else None)
        trainer.save_model(str(folder / "final"))
        lines = [line for line in trainer.state.log_history if "grad_norm" in line]
        return torch.tensor([[line["loss"], line["grad_norm"]] for line in lines])

    return run(work, 2, limit=120)[0], load_file(folder / "final/model.safetensors")


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    ("kind", "placement"),
    [("SFT", "shared"), ("DPO", "shared"), ("DPO", "partitioned"), ("GRPO", "partitioned")],
)
def test_it_trains_and_resumes_as_the_stock_trainer_does(kind, placement, folder):
    for resumes in (False, True):
        expected = train(kind, False, folder, resumes)
        actual = train(kind, True, folder, resumes, shoal_config=shoal.Config(placement=placement))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_pipeline_trains_as_two_replicas_do(kind, folder):
    settings = {"sync_ref_model": False} if kind == "DPO" else {}
    expected = train(kind, True, folder, settings=settings)
    settings |= {"gradient_accumulation_steps": 2}
    config = shoal.Config(pipeline_parallel=2)
    actual = train(kind, True, folder, settings=settings, shoal_config=config)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def test_a_deepspeed_config_in_trls_arguments_and_a_merge_of_the_adapter(folder, monkeypatch):
    import peft

    monkeypatch.setitem(ranks.AUTOMATIC, "placement", "partitioned")
    config = {"train_batch_size": "auto", "zero_optimization": {"stage": 3}}
    (path := folder / "ds.json").write_text(json.dumps(config))

    def work(rank):
        adapter = peft.LoraConfig(r=4, target_modules="all-linear")
        trainer = make_trainer("SFT", True, folder, {"deepspeed": str(path)}, peft_config=adapter)
        trainer.train()
        assert "sharded" in repr(next(trainer.model.parameters()))
        tokens = torch.tensor([[5, 6, 7]])
        with torch.no_grad():
            expected = trainer.model.eval()(tokens).logits
        merged = trainer.model.merge_and_unload()
        merged.save_pretrained(folder / "merged")
        return tokens, expected

    tokens, expected = run(work, 2, limit=120)[0]
    merged, first = (
        small_models.LlamaForCausalLM.from_pretrained(folder / name)(tokens).logits
        for name in ("merged", "model")
    )
    torch.testing.assert_close(merged, expected)
    assert not torch.allclose(first, expected, atol=1e-3)
