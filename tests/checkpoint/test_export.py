"""`shoal checkpoint`"""

import shutil
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import shoal
from shoal.compat import deepspeed
from tests.checkpoint.test_foreign import CASES, DEEPSPEED, train_with_torch
from tests.support import ranks, saves, small_models, toys
from tests.support.commands import ENVIRONMENT, in_process

checkpoint = partial(in_process, "checkpoint")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, saves.write(folder, steps=2)


def test_show(saved):
    code, said = checkpoint("show", saved[0], "--tensors")
    assert code == 0
    for words in [
        "Shoal (format 2), 2-rank job",
        "step       2\n",
        "19 tensors, 93.4 kB: 23,346 float32",
        "AdamW; 186.8 kB of step, exp_avg, exp_avg_sq; lr 0.0081",
        "scheduler  ExponentialLR",
        "all steps  1, 2",
        "head.weight  float32 [53, 48], tied to embedding.weight",
    ]:
        assert words in said
    assert "step       1\n" in checkpoint("show", saved[0], "--step", 1)[1]
    assert "DeepSpeed 0.19.6 (stage 3), 3-rank" in checkpoint("show", DEEPSPEED / "stage3-fp32")[1]


def test_verify_looks_at_every_checkpoint_and_export_at_what_it_takes(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "run")
    code, said = checkpoint("verify", folder)
    assert (code, said.count("intact")) == (0, 2)
    saves.flip_byte(file := folder / "step-00000001.1" / "rank-00001.safetensors", 20_000)
    code, said = checkpoint("verify", folder)
    assert code == 1 and f"DAMAGED: {file} has been altered" in said and "intact" in said
    assert checkpoint("verify", folder, "--step", 2)[0] == 0
    code, said = checkpoint("export", folder, tmp_path / "out", "--step", 1)
    assert code == 1 and str(file) in said and not (tmp_path / "out").exists()


def test_mistakes(saved, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    for arguments, words in [
        (["show", tmp_path], "holds no checkpoint"),
        (["verify", tmp_path / "absent"], "does not exist"),
        (["show", saved[0], "--step", 5], "The saved steps are 1, 2"),
        (["export", saved[0], tmp_path], "would be replaced"),
        (["export", saved[0], tmp_path / "model.safetensors"], "it is a file"),
    ]:
        code, said = checkpoint(*arguments)
        assert code == 1 and words in said
    assert (tmp_path / "model.safetensors").read_text() == "mine"


@pytest.mark.sweep
@pytest.mark.parametrize(
    "build",
    [
        small_models.llama,
        small_models.mixtral,
        lambda: small_models.with_lora(small_models.llama()),
        lambda: small_models.with_lora(small_models.gpt2()),
        lambda: small_models.with_lora(small_models.llama()).get_base_model(),
        lambda: small_models.with_lora(small_models.mixtral()),
    ],
    ids=[
        "llama",
        "mixtral",
        "lora",
        "lora on transposed weights",
        "injected lora",
        "lora on experts",
    ],
)
def test_an_export_is_a_hugging_face_model(tmp_path, build):
    tokens = toys.sentences(2)

    def train(rank):
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        model, engine = saves.start(build, placement="partitioned")
        engine.backward(model(input_ids=tokens, labels=tokens).loss)
        engine.step()
        engine.save(tmp_path / "run")
        return model(input_ids=tokens).logits.detach()

    expected = ranks.run(train, 2)[0]
    for dtype, tolerance in [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)]:
        options = ["--dtype", "bf16"] if dtype == torch.bfloat16 else []
        assert checkpoint("export", tmp_path / "run", tmp_path / str(dtype), *options)[0] == 0
        model = AutoModelForCausalLM.from_pretrained(tmp_path / str(dtype))
        assert model.dtype == dtype
        torch.testing.assert_close(model(tokens).logits.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_deepspeeds_weights_are_exported(case, tmp_path):
    assert checkpoint("verify", DEEPSPEED / case)[0] == 0
    assert checkpoint("export", DEEPSPEED / case, tmp_path)[0] == 0
    held = load_file(DEEPSPEED / case / "held.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    assert exported.keys() == {name for name in held if "/" not in name} - {"head.weight"}
    for name, value in exported.items():  # The masters of stage 0 have no names.
        assert value.equal(held[name].to(value.dtype))
        assert value.dtype == held[name].dtype or case.startswith("stage0")


@pytest.mark.cpu_only
def test_dcps_weights_are_exported(tmp_path):
    weights = ranks.run(partial(train_with_torch, tmp_path / "run", "columns"), 3)[0]
    assert "torch.distributed.checkpoint" in checkpoint("show", tmp_path / "run")[1]
    assert checkpoint("export", tmp_path / "run", tmp_path / "out")[0] == 0
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported, weights[2], atol=0, rtol=0)


@pytest.mark.cpu_only
def test_torch_resumes_from_an_export_for_dcp(saved, tmp_path):
    assert checkpoint("export", saved[0], tmp_path, "--format", "dcp")[0] == 0

    def resume(rank):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        model = fully_shard(toys.Net(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        optimizer = toys.adamw(model)
        state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        model(toys.sentences(2, seed=2)).backward()
        optimizer.step()
        return {name: value.full_tensor() for name, value in model.state_dict().items()}

    torch.testing.assert_close(ranks.run(resume, 2)[0], saved[1][3], atol=2e-6, rtol=0)
    saves.assert_resumes(tmp_path, saved[1], 2)


def test_an_export_that_would_lack_a_part_is_made_only_on_request(tmp_path):
    def save(rank):
        model = nn.Linear(2, 2)
        model.bias.requires_grad_(False)
        config = {"train_batch_size": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
        engine, *_ = deepspeed.initialize(model=model, config=config)
        engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)

    ranks.run(save, 1)
    code, said = checkpoint("export", tmp_path / "run", out := tmp_path / "out")
    assert code == 1 and "lacks the frozen weights 'bias'" in said and not out.exists()
    assert checkpoint("export", tmp_path / "run", out, "--partial")[0] == 0
    assert load_file(out / "model.safetensors").keys() == {"weight"}

    unnamed = next(case for case in CASES if case.startswith("stage0"))
    code, said = checkpoint("export", DEEPSPEED / unnamed, tmp_path / "dcp", "--format", "dcp")
    assert code == 1 and "optimizer's state" in said and "--partial" in said


def test_an_export_never_goes_beside_another_models_config(tmp_path):
    ranks.run(lambda rank: shoal.Engine(small_models.llama()).save(tmp_path / "run"), 1)
    small_models.llama(rms_norm_eps=0.1).config.save_pretrained(out := tmp_path / "out")
    code, said = checkpoint("export", tmp_path / "run", out)
    assert code == 1 and "config.json is not the checkpoint's" in said
    assert saves.names_in(out) == ["config.json"]


def test_values_that_a_dtype_cannot_hold_are_refused(tmp_path):
    def save(rank):
        model = nn.Linear(2, 2)
        nn.init.constant_(model.bias, 1e6)
        shoal.Engine(model).save(tmp_path / "run")

    ranks.run(save, 1)
    code, said = checkpoint("export", tmp_path / "run", tmp_path / "out", "--dtype", "fp16")
    assert code == 1 and "'bias' has values too large" in said


GROWTH = """
import torch.distributed.checkpoint, shoal.checkpoint.export.exporter, shoal.cli
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
before = peak()
try:
    shoal.cli.main()
except SystemExit as end:
    print(end.code, peak() - before)
"""


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--dtype", "bf16"], ["--format", "dcp"]], ids=str)
def test_an_export_takes_little_memory(tmp_path, options):
    def save(rank):
        layers = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))  # Of 17 MB each.
        if "dcp" not in options:  # Safetensors is written a part of a tensor at a time.
            layers = nn.Linear(4096, 12288)
        shoal.Engine(layers).save(tmp_path / "run")

    ranks.run(save, 2)
    command = [sys.executable, "-c", GROWTH, "checkpoint", "export", "run", "out", *options]
    # How much freed memory malloc would otherwise keep is a matter of chance.
    environment = ENVIRONMENT | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    said = subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=100)
    code, growth = map(int, said.split()[-2:])
    assert code == 0 and growth < 90e6
