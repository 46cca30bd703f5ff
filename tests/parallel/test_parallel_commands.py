"""Model parallelism through the commands, DeepSpeed's configs and the Trainer."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shoal.compat.deepspeed as deepspeed
from shoal import Config
from shoal.compat import hf
from tests.support import ROOT, families, ranks, small_models, trainers
from tests.support.commands import in_process, shoal
from tests.support.families import assert_close
from tests.support.recipes import TEXT, metrics, refusal, train


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    families.build("qwen2", vocab_size=257).save_pretrained(folder)
    small_models.byte_tokenizer().save_pretrained(folder)
    (folder / "fox.txt").write_text(TEXT)
    return folder


@pytest.mark.exhaustive
@pytest.mark.slow
def test_shoal_generate_matches_the_plain_model(model):
    tokenizer = small_models.byte_tokenizer()
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokens = plain.generate(torch.tensor([tokenizer("-n $x")["input_ids"]]), max_new_tokens=12)
    result = shoal("generate", "--model", model, "-n", 3, "--max-new-tokens", 12, "--", "-n $x")
    reference = tokenizer.decode(tokens[0, 5:], skip_special_tokens=True)
    assert (result.stdout.split(), result.stderr) == (reference.split(), "")
    for options, words in [([""], "is empty"), (["a", "--chat"], "no chat"), (["a"], "64 tokens")]:
        assert words in in_process("generate", "--model", model, *options)[1]


@pytest.mark.slow
def test_shoal_train_gives_the_same_model_and_adapter(model, tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps({"tensor_parallel": {"autotp_size": 2}}))
    command = ["--model", model, "--data", model / "fox.txt", "--seq-len", 32]
    command += ["--steps", 3, "--batch-size", 2, "--lora-rank", 2, "--lr", 1e-5, "--output"]
    train(*command, tmp_path / "whole", "-n", 1)
    assert "on 2 ranks" in train(*command, tmp_path / "staged", "--pipeline-parallel", 2)
    said = train(*command, tmp_path / "split", "--config", path, "--sequence-parallel", 2)
    assert "on 4 ranks" in said
    runs = [
        (
            load_file(folder / "model.safetensors"),
            load_file(folder / "adapter/adapter_model.safetensors"),
            [[line[key] for key in ("loss", "grad_norm", "eval_loss")] for line in metrics(folder)],
        )
        for folder in (tmp_path / "split", tmp_path / "staged", tmp_path / "whole")
    ]
    assert_close(runs[:2], runs[2:] * 2)
    assert "does not divide" in refusal(*command, tmp_path, "--tensor-parallel", 2, "-n", 3)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "split", [{"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}]
)
def test_deepspeeds_configs(tmp_path, split, placement):
    def work(rank, config):
        config = config | {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
        config |= {
            "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
            "hybrid_engine": {"enabled": True},
        }
        engine, _, loader, _ = deepspeed.initialize(
            model=families.build("gpt2"), training_data=families.DATA, config=config
        )
        for batch in loader:
            engine.backward(engine(**batch).loss), engine.step()
        engine.save_16bit_model(tmp_path), deepspeed.comm.barrier()
        fused = deepspeed.utils.safe_get_full_fp32_param(engine.transformer.h[0].attn.c_attn.weight)
        tokens = engine.generate(input_ids=torch.tensor([[4, 5]]), max_new_tokens=4, pad_token_id=0)
        return (
            dict(torch.load(tmp_path / "pytorch_model.bin")),
            fused,
            tokens,
            engine.global_samples,
        )

    assert_close(ranks.run(lambda r: work(r, split), 4)[1], ranks.run(lambda r: work(r, {}), 2)[1])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "split", [{"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}]
)
def test_the_trainer(tmp_path, split):
    expected = trainers.train(transformers, tmp_path / "stock", 1)
    options = {"deepspeed": split, "gradient_accumulation_steps": trainers.BATCH // 2}
    trainers.assert_alike(trainers.train(hf, tmp_path / "split", 4, **options), expected)


def test_the_trainer_with_a_pipeline(tmp_path):
    expected = trainers.train(transformers, tmp_path / "stock", 1)
    options = {"trainer": {"shoal_config": Config(pipeline_parallel=2)}}
    options["gradient_accumulation_steps"] = trainers.BATCH // 2
    trainers.assert_alike(trainers.train(hf, tmp_path / "split", 4, **options), expected)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_rl_example_learns():
    example = ROOT / "examples/reinforce.py"
    result = shoal("run", "-n", 2, example, "--tensor-parallel", 2)
    rewards = [float(line.split()[3].rstrip(",")) for line in result.stdout.splitlines()]
    assert rewards[0] < 0.3 and rewards[-1] > 0.7, result.stderr


@pytest.mark.exhaustive
@pytest.mark.slow
def test_shoal_train_has_the_same_bits_with_replicas(model, tmp_path):
    command = ["--model", model, "--data", model / "fox.txt", "--seq-len", 32]
    command += ["--steps", 3, "--batch-size", 2, "--threads", 1, "--output"]
    train(*command, tmp_path / "one", "-n", 1)
    assert "on 2 ranks" in train(*command, tmp_path / "two", "--replicas", 2)
    saved = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("one", "two")]
    assert saved[0] == saved[1]
