"""Scripts that were written for DeepSpeed."""

import argparse
import copy
import importlib
import json
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

import shoal.compat.deepspeed as deepspeed
from shoal import CheckpointError, ConfigError, ShoalError
from shoal.compat.deepspeed import utils
from tests.saved import specimen
from tests.support import SAVED, compiling, deepspeed_script, ranks, small_models, toys
from tests.support.commands import in_process

ADAM = {"optimizer": {"type": "Adam", "params": {"lr": 0.01}}}
PLAIN_SGD = {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0}


def start(model, stage=3, steps=1, **config):
    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": steps}
    config = sizes | {"zero_optimization": {"stage": stage}} | config
    return deepspeed.initialize(model=model, config=config)[0]


def one_weight():
    nn.init.zeros_((model := nn.Linear(1, 1, bias=False)).weight)
    return model


def weight_of(engine):
    return utils.safe_get_full_fp32_param(engine.module.weight).item()


def of(value):
    return torch.tensor([float(value)])


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(50, 60), nn.Linear(60, 50), nn.Linear(50, 50))


def take_steps(engine, count):
    for _ in range(count * engine.gradient_accumulation_steps()):
        number = engine.micro_steps % engine.gradient_accumulation_steps() * engine.world_size
        seed = 100 * engine.global_steps + number + engine.global_rank
        inputs = torch.randn(3, 50, generator=torch.Generator().manual_seed(seed))
        engine.backward(engine(inputs).float().square().mean())
        engine.step()
    return {n: utils.safe_get_full_fp32_param(p) for n, p in engine.module.named_parameters()}


@pytest.mark.slow
def test_the_script_gives_what_it_gave_under_the_real_deepspeed(placement):
    def work(rank):
        warnings.filterwarnings("ignore", "These keys")
        return {case: deepspeed_script.train(deepspeed, case) for case in deepspeed_script.CASES}

    ours, theirs = ranks.run(work, 2)[0], json.loads((SAVED / "deepspeed-runs.json").read_text())
    assert ours.keys() == theirs.keys()
    for case in ours:
        deepspeed_script.compare(ours[case], theirs[case])


def test_gradients_are_averaged_or_summed_and_a_loss_is_divided_once(placement):
    def work(rank):
        for op, expected in (("mean", -2), ("SUM", -4)):
            engine = start(one_weight(), **PLAIN_SGD, gradient_allreduce_op=op)
            engine.backward(engine(of(1 + 2 * rank))), engine.step()
            assert weight_of(engine) == expected
        first, second = (start(one_weight(), steps=4, **PLAIN_SGD) for _ in range(2))
        for number in range(4):
            loss = first(of(2)) + first.module(of(3)) + second(of(7)) + 8
            assert first.backward(loss) == 2
            assert first.is_gradient_accumulation_boundary() == (number == 3)
            first.step(), second.step()
        assert (weight_of(first), weight_of(second), first.global_samples) == (-5, -7, 8)
        first.set_gradient_accumulation_boundary(True)
        first.backward(first(of(5)), scale_wrt_gas=False), first.step()
        assert (weight_of(first), first.get_global_grad_norm()) == (-10, 5)

    ranks.run(work, 2)


def test_a_partition_size_makes_replicas_and_gradients_travel_in_bf16(placement):
    def work(rank):
        zero = {"stage": 3, "mics_shard_size": 1}
        engine = start(
            one_weight(), **PLAIN_SGD, zero_optimization=zero, communication_data_type="bf16"
        )
        engine.backward(engine(of(1 + 2**-12))), engine.step()
        assert (engine._driver.engine._mesh.replicate.size, weight_of(engine)) == (2, -1)

    ranks.run(work, 2)


@pytest.mark.parametrize("who", ["engine", "optimizer", "module", "basic_optimizer"])
def test_zero_grad_drops_gradients_in_the_stages_where_deepspeeds_does(who, placement):
    def work(rank):
        warnings.filterwarnings("ignore", r"zero_grad\(\) keeps")
        for stage, expected in ((0, -3), (2, -4)):
            engine = start(one_weight(), stage, steps=2, **PLAIN_SGD)
            for value in (2, 6):
                (engine if who == "engine" else getattr(engine, who)).zero_grad()
                engine.backward(engine(of(value))), engine.step()
            assert weight_of(engine) == expected
            engine = start(one_weight(), stage, **PLAIN_SGD)
            engine.backward(engine(of(100)))
            (engine if who == "engine" else getattr(engine, who)).zero_grad()
            engine.backward(engine(of(1))), engine.step()
            assert weight_of(engine) == -1

    ranks.run(work, 2)


def test_a_scheduler_may_come_later_and_take_a_metric(tmp_path):
    def work(rank):
        engine = start(one_weight(), **PLAIN_SGD)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        engine.lr_scheduler = plateau(engine.optimizer, factor=0.5, patience=0)
        for _ in range(3):
            engine.backward(engine(of(1))), engine.step({"metrics": 1.0})
        engine.save_checkpoint(tmp_path), engine.load_checkpoint(tmp_path)
        return engine.get_lr(), next(engine.deepspeed_io([of(5)] * 2)).item()

    assert ranks.run(work, 2)[0] == ([0.25], 5)


def test_initialize_takes_the_scripts_own_objects_and_leaves_its_config_alone(tmp_path):
    def work(rank):
        config = {"train_batch_size": 4, "optimizer": {"type": "X", "params": {"max_grad_norm": 1}}}
        before, model = copy.deepcopy(config), nn.Linear(1, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "Torch has no collective library")
            engine, optimizer, loader, scheduler = deepspeed.initialize(
                model=model,
                optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1),
                lr_scheduler=lambda made: torch.optim.lr_scheduler.StepLR(made, 1, 0.5),
                training_data=[of(number) for number in range(7)],
                config_params=config,
            )
        assert config == before == engine.config and len(caught) == (rank == 0)
        later, rates = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1), engine.get_lr()
        for batch in loader:
            engine.backward(engine(batch).sum()), engine.step(), later.step()
        assert (rates, scheduler.last_epoch, optimizer.overflow) == ([1], 2, False)
        assert engine.get_lr() == [pytest.approx(0.05**2)] and engine.in_features == 1
        with pytest.raises(AttributeError, match="docs/deepspeed"):
            engine.train_batch()

        parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
        parser.add_argument("--local_rank", default=-1)
        (path := tmp_path / f"{rank}.json").write_text('{"train_batch_size": 2}')
        args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
        assert deepspeed.initialize(args, model)[1:] == (None, None, None)
        assert args.local_rank == deepspeed.comm.get_rank() == rank
        with pytest.raises(ConfigError, match="Both"):
            deepspeed.initialize(args, model, config={})

    ranks.run(work, 2)


def test_deepcompile_compiles_the_blocks_and_gives_the_same_weights():
    def train(rank, is_on):
        compiling.prepare("eager")
        torch.manual_seed(0)
        engine = start(
            toys.Net(),
            optimizer={"type": "SGD", "params": {"lr": 0.1}},
            compile={"deepcompile": is_on},
        )
        if is_on:
            engine.compile()
            with pytest.raises(ConfigError, match="with no arguments"):
                engine.compile(backend="eager")
            with pytest.warns(UserWarning, match="have no effect"):
                engine.compile(schedule=[])
        assert engine.is_compiled == engine.is_deepcompile_active() == is_on
        engine.backward(engine(toys.sentences(2)))
        engine.step()
        assert compiling.graph_count() == is_on
        return engine.module.state_dict()

    torch.testing.assert_close(
        *(ranks.run(lambda r, on=on: train(r, on), 1) for on in (True, False))
    )


def test_the_timeout_is_the_arguments_or_else_the_variables():
    def work(rank):
        seen = [deepspeed.comm.timeout_seconds()]
        os.environ["DEEPSPEED_TIMEOUT"] = "2"
        seen.append(start(one_weight())._driver.engine._config.timeout)
        deepspeed.init_distributed("nccl", timeout=timedelta(seconds=7))
        return [*seen, deepspeed.comm.timeout_seconds()]

    assert ranks.run(work, 1) == [[600, 120, 7]]


@pytest.mark.parametrize(
    "code",
    [
        "deepspeed.moe.mappings",
        "import {}.linear",
        "from {}.ops.adam import Other",
        "from {} import x",
    ],
)
def test_a_name_that_is_not_offered_points_to_the_guide(code):
    with pytest.raises((AttributeError, ImportError), match=r"not offer deepspeed\..*deepspeed.md"):
        exec(code.format(deepspeed.__name__))
    assert importlib.import_module(f"{deepspeed.__name__}.utils.zero_to_fp32")


@pytest.mark.parametrize("module", ["comm", "zero", "ops.lamb", "runtime.engine", "utils"])
def test_every_public_module_explains_a_missing_name(module):
    with pytest.raises(AttributeError, match=f"not offer deepspeed.{module}.other"):
        _ = importlib.import_module(f"{deepspeed.__name__}.{module}").other
    with pytest.raises(ImportError, match=f"not offer deepspeed.{module}.other"):
        exec(f"from {deepspeed.__name__}.{module} import other")


def test_fp16_skips_steps_until_the_scale_fits_and_says_if_none_does():
    def work(rank):
        warnings.filterwarnings("ignore", "A step was skipped")
        schedule = {"type": "WarmupLR", "params": {"warmup_min_lr": 1}}
        fp16 = {"enabled": True, "initial_scale_power": 17, "min_loss_scale": 2**14}
        engine = start(one_weight(), **PLAIN_SGD, fp16=fp16, scheduler=schedule)
        for _ in range(4):
            engine.backward(engine(of(1)).float()), engine.step()
        counts = engine.global_steps, engine.skipped_steps, engine.lr_scheduler.last_batch_iteration
        assert counts == (4, 3, 0) and (engine.optimizer.loss_scale, weight_of(engine)) == (
            2**15,
            -1,
        )
        with pytest.raises(ShoalError, match="lowest loss scale"):
            for _ in range(2):
                engine.backward(engine(of(100)).float()), engine.step()

    ranks.run(work, 2)


@pytest.mark.parametrize("stage", [0, 3])
def test_master_weights_gradients_and_state_can_be_read_in_full(stage, placement):
    def work(rank):
        plain, engine = layers(), start(layers(), stage, steps=2, gradient_clipping=0, **ADAM)
        optimizer = torch.optim.Adam(plain.parameters(), 0.01)
        pairs, inputs = (
            zip(engine.parameters(), plain.parameters(), strict=True),
            torch.randn(6, 50),
        )
        pairs = list(pairs)
        plain(inputs).square().mean().backward()
        engine.backward(engine(inputs[rank]).square().mean())
        with pytest.raises(ShoalError, match="boundary"):
            utils.safe_get_full_grad(pairs[0][0])
        engine.step()
        engine.backward(engine(inputs[3 + rank]).square().mean())
        for ours, theirs in pairs:
            torch.testing.assert_close(utils.safe_get_full_grad(ours), theirs.grad)
        engine.step(), optimizer.step()
        for ours, theirs in pairs:
            assert utils.safe_get_full_grad(ours) is None
            mean = utils.safe_get_full_optimizer_state(ours, "exp_avg")
            torch.testing.assert_close(mean, optimizer.state[theirs]["exp_avg"])
            utils.safe_set_full_fp32_param(ours, theirs * 2)
            assert torch.equal(utils.safe_get_full_fp32_param(ours), theirs * 2)
        local = engine.optimizer.state_dict()
        assert local["param_groups"][0]["lr"] == 0.01
        assert local["param_groups"][0]["params"] == list(range(len(pairs)))
        for index, state in local["state"].items():
            shard = utils.safe_get_local_optimizer_state(pairs[index][0], "exp_avg")
            assert torch.equal(state["exp_avg"].flatten(), shard)
        take_steps(engine, 1)

    ranks.run(work, 3)


@pytest.mark.float64
def test_init_builds_on_rank_0_alone_and_gathered_parameters_can_be_edited(tmp_path, placement):
    torch.manual_seed(0)
    (llama := small_models.llama()).save_pretrained(tmp_path)

    def work(rank):
        expected, drawn = layers().state_dict(), torch.rand(1)
        with deepspeed.zero.Init():
            model = layers().to("cpu")
        assert model[0].weight.is_meta == (rank != 0) and torch.rand(1) == drawn
        for value in (1, 2):
            with deepspeed.zero.GatheredParameters(model[value].bias, modifier_rank=0):
                assert torch.equal(model[value].bias, expected[f"{value}.bias"])
                model[value].bias.data.fill_(value) if rank == 0 else None
            expected[f"{value}.bias"].fill_(value)
            engine = start(model, **ADAM) if value == 1 else engine  # noqa: F821
        with deepspeed.zero.GatheredParameters(model.parameters()):
            if rank == 1:
                toys.assert_same_tensors(
                    {k: v.clone() for k, v in model.state_dict().items()}, expected
                )
        dist.barrier()
        take_steps(engine, 1)
        with deepspeed.zero.Init(config_dict_or_path={}, dtype=torch.float64):
            loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
        assert loaded.lm_head.weight.is_meta == (rank != 0)
        engine = start(loaded)
        assert loaded.lm_head.weight.dtype == torch.float64
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        return engine.generate(torch.tensor([[1, 2]]), max_new_tokens=3, pad_token_id=0)

    expected = llama.generate(torch.tensor([[1, 2]]), max_new_tokens=3, pad_token_id=0)
    assert all(torch.equal(tokens, expected) for tokens in ranks.run(work, 2))


def test_a_run_resumes_by_tag_on_other_ranks_bit_identically(tmp_path, placement):
    config = ADAM | {"bf16": {"enabled": True}, "scheduler": {"type": "LRRangeTest"}}
    state = {"args": argparse.Namespace(lr=0.1), "epoch": 3}

    def first(rank):
        engine = start(layers(), steps=2, **config)
        with warnings.catch_warnings(action="ignore"):
            assert engine.load_checkpoint(tmp_path) == (None, None)
        take_steps(engine, 2)
        engine.save_checkpoint(tmp_path, client_state=state)
        weights = take_steps(engine, 2)
        engine.save_checkpoint(tmp_path, "other", save_latest=False)
        engine.save_16bit_model(tmp_path), dist.barrier()
        return weights

    def second(rank):
        engine = start(layers(), 1, steps=4, **config)
        assert engine.load_checkpoint(tmp_path)[1] == state
        assert (engine.global_steps, engine.global_samples) == (2, 8)
        weights = take_steps(engine, 2)
        with pytest.raises(CheckpointError, match="'othr'"):
            engine.load_checkpoint(tmp_path, "othr")
        engine = start(layers(), **config)
        engine.load_checkpoint(tmp_path, "other", load_optimizer_states=False)
        assert utils.safe_get_full_optimizer_state(engine.module[0].bias, "exp_avg") is None
        assert engine.lr_scheduler.last_batch_iteration == 3
        return weights

    expected = ranks.run(first, 2)[0]
    toys.assert_same_tensors(ranks.run(second, 1)[0], expected)
    read = utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    toys.assert_same_tensors(read(tmp_path, "other"), expected)
    halves = {name: value.bfloat16() for name, value in expected.items()}
    toys.assert_same_tensors(torch.load(tmp_path / "pytorch_model.bin"), halves)
    code, output = in_process("checkpoint", "verify", tmp_path)
    assert code == 0 and "global_step2/step-" in output


def test_tags_of_any_name_keep_their_counts_and_are_all_verified(tmp_path):
    def work(rank):
        engine = start(layers(), **ADAM)
        engine.global_steps = 100
        for tag in ("best", "epoch/1", "epoch/2"):
            take_steps(engine, 1), engine.save_checkpoint(tmp_path, tag)
        (engine := start(layers(), **ADAM)).load_checkpoint(tmp_path)
        return engine.global_steps, engine.global_samples

    assert ranks.run(work, 1) == [(103, 3)]
    for tag in ("best", "epoch/1"):
        os.truncate(next((tmp_path / tag).glob("*/rank-*")), 100)
    code, output = in_process("checkpoint", "verify", tmp_path)
    assert (code, output.count("DAMAGED"), output.count("intact")) == (1, 2, 1)


def test_a_missing_tag_is_an_error_even_if_no_checkpoint_is_the_latest(tmp_path):
    def work(rank):
        engine = start(layers(), **ADAM)
        with pytest.warns(UserWarning, match="Nothing was loaded"):
            assert engine.load_checkpoint(tmp_path / "run", "best") == (None, None)
        engine.save_checkpoint(tmp_path / "run", "best", save_latest=False)
        with pytest.raises(CheckpointError, match="none with the tag 'bset'"):
            engine.load_checkpoint(tmp_path / "run", "bset")

    ranks.run(work, 1)


def test_frozen_weights_can_be_left_out(tmp_path):
    def work(rank):
        (model := layers())[0].requires_grad_(False)
        engine = start(model, **ADAM)
        expected = take_steps(engine, 1)
        engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        take_steps(engine, 1), engine.load_checkpoint(tmp_path)
        toys.assert_same_tensors(take_steps(engine, 0), expected)
        with pytest.raises(CheckpointError, match=r"0\.weight"):
            start(layers()).load_checkpoint(tmp_path)

    ranks.run(work, 2)
    assert "0.weight" not in utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path)


def test_a_checkpoint_of_the_real_deepspeed_resumes():
    def work(rank):
        model = specimen.Specimen()
        optimizer = specimen.make_optimizer(model)
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=specimen.make_scheduler(optimizer),
            config={"train_batch_size": 2},
        )
        folder = SAVED / "deepspeed/stage3-fp32"
        assert engine.load_checkpoint(folder)[0] and engine.global_steps == 3
        assert engine.global_samples == 3 * 3 * 4  # Steps, ranks and samples, as it was saved.

    ranks.run(work, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["OneBitLamb", "OneBitAdam", "ZeRO++", "ZeRO-Infinity"])
def test_methods_for_slow_links_and_little_memory_train_and_resume(method, tmp_path):
    params = {
        "lr": 0.01 if "Lamb" in method else 0.001,
        "freeze_step": 3,
        "cuda_aware": False,
        "comm_backend_name": "nccl",
    }
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {
        "ZeRO++": {"zero_quantized_weights": True, "zero_quantized_gradients": True},
        "ZeRO-Infinity": {"offload_optimizer": disk, "offload_param": disk},
    }.get(method)
    config = (
        ADAM | {"zero_optimization": {"stage": 3, **zero}}
        if zero
        else {"optimizer": {"type": method, "params": params}}
    )

    def run(rank):
        warnings.filterwarnings("ignore", "These keys")
        engine, inputs = start(layers(), stage=0, steps=2, **config), torch.randn(50, 50)
        before = engine(inputs).square().mean().item()
        take_steps(engine, 5)
        engine.save_checkpoint(tmp_path / "run")
        expected = take_steps(engine, 3)
        assert engine(inputs).square().mean() < 0.8 * before
        engine = start(layers(), stage=0, steps=2, **config)
        engine.load_checkpoint(tmp_path / "run")
        toys.assert_same_tensors(take_steps(engine, 3), expected)
        return expected

    toys.assert_same_tensors(*ranks.run(run, 2))
