"""Scripts that were written for DeepSpeed's `PipelineModule` and `MoE`."""

import json
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal.compat.deepspeed as deepspeed
from shoal import ConfigError, MismatchError, ShoalError
from shoal.compat.deepspeed import utils
from shoal.compat.deepspeed.moe.layer import MoE, find_degree
from shoal.compat.deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from shoal.compat.deepspeed.runtime.pipe import topology
from shoal.compat.deepspeed.runtime.pipe.module import PipelineError
from tests.saved import parallel_specimens as specimens
from tests.support import SAVED, ranks
from tests.support import deepspeed_parallel_script as script

mse = nn.functional.mse_loss


def start(model, zero=1, steps=1, data=None, **config):
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": steps}
    config = sizes | {"optimizer": script.SGD["optimizer"]} | script.stage(zero) | config
    return deepspeed.initialize(model=model, config=config, training_data=data)[0]


def pair(seed):
    return tuple(torch.randn(2, 2, 3, generator=torch.Generator().manual_seed(seed)))


def linears(count=4):
    torch.manual_seed(0)
    return [nn.Linear(3, 3) for _ in range(count)]


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=4)
@pytest.mark.parametrize("part", range(4))
def test_the_scripts_give_what_they_gave_under_the_real_deepspeed(placement, part):
    theirs = json.loads((SAVED / "deepspeed-parallel-runs.json").read_text())
    assert list(theirs) == script.CASES
    cases = script.CASES[(part - (placement == "shared")) % 4 :: 4]

    def work(rank):
        warnings.filterwarnings("ignore", "These keys")
        return {case: script.train(deepspeed, case) for case in cases}

    ours = ranks.run(work, script.RANKS, limit=300)
    for case in cases:
        script.compare([each[case] for each in ours], theirs[case])


def saved_model(kind):
    def mixture():
        arguments = specimens.WIDTH, specimens.Shifted(), specimens.EXPERTS, 2
        return MoE(*arguments, drop_tokens=False)

    if kind == "moe":
        return specimens.Sparse([mixture] * 2)
    layers = [
        TiedLayerSpec(key, make, forward_fn=function) if key else function or LayerSpec(make)
        for make, key, function in specimens.LAYERS
    ]
    layers = list(specimens.SparseStack([mixture] * 2)) if kind == "both" else layers
    return PipelineModule(layers, 4 if kind == "pipeline" else 2, loss_fn=specimens.loss_of)


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=2)
def test_training_goes_on_from_deepspeeds_checkpoints_on_other_stages_and_experts(placement):
    def resume(case):
        model = saved_model(case.split("-")[0])
        split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
        optimizer, scheduler = specimens.make_training(split(specimens.make_groups(model)))
        config = {"train_batch_size": specimens.BATCH, "gradient_clipping": 0}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
        )
        folder = SAVED / "deepspeed-parallel" / case
        assert engine.load_checkpoint(folder)[1]["epoch"] == 7
        for step in (3, 4):
            tokens = specimens.batch_of(
                step, engine.global_rank % engine.dp_world_size, engine.dp_world_size
            )
            if isinstance(model, PipelineModule):
                engine.train_batch(iter([(tokens, tokens)]))
            else:
                engine.backward(engine(tokens))
                engine.step()
        held = load_file(folder / "held.safetensors").items()
        later = {name[len("later/") :]: v for name, v in held if name.startswith("later/")}
        torch.testing.assert_close(dict(model.state_dict()), later, rtol=0, atol=1e-5)
        deepspeed.comm.barrier()
        engine.destroy()

    cases = "pipeline-0-fp32", "pipeline-1-fp32", "moe-2-fp32-blocked", "both-1-fp32"
    ranks.run(lambda rank: list(map(resume, cases)), 4, limit=120)


class Mixed(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.moe = MoE(3, nn.Linear(3, 3), 4, ep_size, k=3, min_capacity=1)

    def forward(self, inputs, targets):
        output, balance, _ = self.moe(self.first(inputs))
        return mse(self.last(output), targets) + balance


def train(engine, steps):
    for step in steps:
        engine.backward(engine(*pair(10 * step + engine.global_rank)))
        engine.step()
    return {n: utils.safe_get_full_fp32_param(p) for n, p in engine.module.named_parameters()}


@pytest.mark.medium
def test_ep_size_changes_no_result_and_checkpoints_move_between_sizes(placement, tmp_path):
    def work(rank):
        warnings.filterwarnings("ignore", "Since the checkpoint")
        for number, optimizer in enumerate([script.SGD["optimizer"], {"type": "Lamb"}]):
            begin = partial(start, gradient_clipping=0.1, optimizer=optimizer)
            expected = train(begin(Mixed(1)), range(6))
            for first, sizes in enumerate([(2, 3), (1, 0), (2, 2)]):
                engine = begin(Mixed(sizes[0]), sizes[1])
                if first:
                    engine.load_checkpoint(tmp_path, f"{number}-{first - 1}")
                experts = engine.moe.deepspeed_moe.experts.deepspeed_experts
                held = [each.weight.numel() > 0 for each in experts]
                assert held == [sizes[0] == 1 or at // 2 == rank for at in range(4)]
                found = train(engine, range(2 * first, 2 * first + 2))
                engine.save_checkpoint(tmp_path, f"{number}-{first}", save_latest=False)
                engine.destroy()
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
            torch.testing.assert_close(
                dict(engine.module.state_dict()), expected, rtol=0, atol=1e-6
            )

    ranks.run(work, 2, limit=120)


def test_the_whole_model_can_be_read_edited_and_saved(placement, tmp_path):
    def work(rank):
        for model in (Mixed(2), PipelineModule(linears(), 2, loss_fn=mse)):
            engine = start(model)
            with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=0):
                for number, parameter in enumerate(model.parameters()):
                    parameter.data.fill_(number + 100 * rank)
            for number, parameter in enumerate(model.parameters()):
                full = utils.safe_get_full_fp32_param(parameter)
                assert full.numel() and (full == number).all()
                utils.safe_set_full_fp32_param(parameter, -full)
            engine.save_16bit_model(tmp_path)
            deepspeed.comm.barrier()
            saved = torch.load(tmp_path / "pytorch_model.bin")
            for number, (name, _) in enumerate(model.named_parameters()):
                assert saved[name].numel() and (saved[name] == -number).all()

    ranks.run(work, 2)


def test_uneven_passes_over_divided_experts_are_an_error_and_no_hang():
    def work(rank):
        with pytest.raises(ShoalError, match="after its engine is made"):
            Mixed(2)(*pair(0))
        engine = start(Mixed(2))
        with pytest.raises(MismatchError, match=r"(?s)deepspeed_experts.*same number of batches"):
            engine(*pair(0)) if rank else engine.zero_grad() or engine.step()

    ranks.run(work, 2)


@pytest.mark.medium
def test_a_pipeline_trains_as_one_process_does(placement, tmp_path):
    def work(rank):
        warnings.filterwarnings("ignore", "Since the checkpoint")
        data = [(x, y) for seed in range(6) for x, y in zip(*pair(seed), strict=True)]
        plain = nn.Sequential(*linears())
        optimizer = torch.optim.SGD(plain.parameters(), **script.SGD["optimizer"]["params"])
        reentrant = {"activation_checkpoint_func": partial(checkpoint, use_reentrant=True)}
        for step, (zero, options) in enumerate([(3, {}), (0, reentrant), (2, {})]):
            model = PipelineModule(linears(), 2, loss_fn=mse, **options)
            model.get_additional_losses = lambda: {"one": torch.ones(())}
            section = {"activation_checkpoint_interval": 1}
            engine = start(model, zero, 2, data[4 * step :], pipeline=section)
            assert model.activation_checkpoint_interval == 1
            assert [p.numel() > 0 for p in model.parameters()] == [not rank] * 4 + [rank] * 4
            if step:
                engine.load_checkpoint(tmp_path)
            batches = [pair(2 * step), pair(2 * step + 1)]
            outputs = [plain(inputs) for inputs, _ in batches]
            loss = sum(mse(ours, y) for ours, (_, y) in zip(outputs, batches, strict=True)) / 2
            mean = engine.eval_batch(iter(batches), compute_loss=False)
            torch.testing.assert_close(mean, sum(outputs) / 2 if rank else None)
            torch.testing.assert_close(engine.train_batch(), loss)
            assert engine.get_additional_losses() == {"one": 1}
            loss.backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 1)
            optimizer.step(), optimizer.zero_grad()
            engine.save_checkpoint(tmp_path)
            engine.destroy()
            torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))

    ranks.run(work, 2)


def test_a_stage_builds_only_its_own_layers_and_may_have_no_weights():
    def work(rank):
        layers = [LayerSpec(nn.Linear, 3, 3), torch.tanh, LayerSpec(nn.Linear, 3, 3)]
        model = PipelineModule(layers, 3, loss_fn=mse, partition_method="uniform").to("cpu")
        assert [p.is_meta for p in model.parameters()] == [rank != 0] * 2 + [rank != 2] * 2
        engine = start(model, bf16={"enabled": True})
        engine.set_batch_fn(lambda batch: (batch["x"].bfloat16(), batch["y"].bfloat16()))
        batch = dict(zip("xy", pair(0), strict=True))
        losses = [engine.train_batch(None if rank == 1 else iter([batch])) for _ in range(3)]
        assert losses[2] < losses[0]

    ranks.run(work, 3)


class Normed(nn.Linear):
    def __init__(self, kind):
        super().__init__(3, 3)
        if kind == "buffer":
            self.register_buffer("start", self.weight.detach().clone())
        elif kind == "data":
            self.weight.data = torch.eye(3) * self.weight.sum().item()
        else:
            getattr(nn.utils.parametrizations, kind)(self)


def test_a_layers_constructor_may_compute_with_its_weights():
    def work(rank):
        losses, kinds = [], ("buffer", "data", "weight_norm", "spectral_norm")
        for stages in (1, 2):
            layers = [LayerSpec(Normed, kind) for kind in kinds]
            options = {"seed_layers": True, "partition_method": "uniform"}
            model = PipelineModule(layers, stages, loss_fn=mse, **options)
            theirs = model.get_submodule("0" if rank else "3").bias
            assert theirs.is_meta == (stages == 2)
            engine = start(model)
            losses.append([engine.train_batch(iter([pair(step)])) for step in range(2)])
        torch.testing.assert_close(*losses)

    ranks.run(work, 2)


def test_evaluation_passes_between_layers_what_training_does():
    def work(rank):
        first, second = linears(2)
        layers = [first, lambda hidden: (hidden,), second, torch.tanh]
        options = {"activation_checkpoint_interval": 1, "partition_method": "uniform"}
        engine = start(PipelineModule(layers, 2, loss_fn=mse, **options), steps=2)
        engine.micro_batches = 1
        assert engine.eval_batch(iter([pair(0)])) == engine.train_batch(iter([pair(0)]))

    ranks.run(work, 2)


def test_a_forward_of_ones_own_is_warned_of():
    class Scaled(PipelineModule):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    def work(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            Scaled(linears(), 1), Scaled(linears(), 2)
        assert ["Scaled.forward once" in str(each.message) for each in caught] == [True] * (
            not rank
        )

    ranks.run(work, 2)


def test_a_rank_whose_experts_are_frozen_still_returns_the_others_gradients():
    def work(rank):
        results = []
        for size in (1, 2):
            model = Mixed(size)
            model.first.requires_grad_(False)
            model.moe.deepspeed_moe.experts.deepspeed_experts[:2].requires_grad_(False)
            results.append(train(start(model), range(2)))
        torch.testing.assert_close(*results, rtol=0, atol=1e-6)

    ranks.run(work, 2)


def test_experts_that_are_filled_by_deepspeeds_local_numbers_are_refused():
    def work(rank):
        for count in (4, 2):
            (model := Mixed(2)).moe.set_deepspeed_parallelism()
            for number in range(count):
                nn.init.eye_(model.moe.deepspeed_moe.experts.deepspeed_experts[number].weight)
            if count == 2 and rank == 1:
                with pytest.raises(ConfigError, match="only to experts of other ranks"):
                    find_degree(model)
            else:
                assert find_degree(model) == 2

    ranks.run(work, 2)


def test_bad_data_raises_on_all_stages_and_training_can_go_on():
    def work(rank):
        engine = start(PipelineModule(linears(), 3, loss_fn=mse), steps=2)
        for call in (engine, engine.backward, engine.step, torch.no_grad()(engine.train_batch)):
            with pytest.raises(PipelineError, match="train_batch"):
                call()
        with pytest.raises(ShoalError, match="needs an iterator"):
            engine.train_batch()
        with pytest.raises(ShoalError, match="pair of inputs and labels"):
            engine.train_batch(iter([{"inputs": 1}] * 2))
        with pytest.raises(StopIteration, match="needs 2 micro-batches"):
            engine.train_batch(iter([pair(0)] * (1 + (rank < 2))))
        assert engine.train_batch(iter([pair(0)] * 2)) > 0 and engine.global_steps == 1

    ranks.run(work, 3)


def test_what_is_not_supported_is_refused_by_name():
    def work(rank):
        pipeline, mixture = partial(PipelineModule, linears()), partial(MoE, 3, nn.Linear(3, 3))
        tied = partial(TiedLayerSpec, "key", nn.Linear, 3, 3)
        for text, make in {
            "num_stages or a topology": pipeline,
            "does not divide the 2 ranks": partial(pipeline, 3),
            "too few for 2 stages": partial(PipelineModule, linears(1), 2),
            "Layer 1 is a type": partial(PipelineModule, [nn.Tanh(), nn.Tanh], 2),
            "subclass of torch.nn.Module": partial(LayerSpec, torch.tanh),
            "not 'profile'": partial(pipeline, 2, partition_method="profile"),
            "matches none of the types": partial(pipeline, 2, partition_method="type:conv"),
            "invalid regex": partial(pipeline, 2, partition_method="type:("),
            "2 model": partial(pipeline, topology=topology.PipeModelDataParallelTopology(1, 2, 1)),
            "job has 2 ranks": partial(pipeline, topology=topology.PipeDataParallelTopology(2, 2)),
            "has 'table'": partial(PipelineModule, [tied(tied_weight_attr="table")] * 2, 2),
            "autotp_size cannot": lambda: start(pipeline(1), tensor_parallel={"autotp_size": 2}),
            "multiple of ep_size": partial(mixture, 3, 2),
            "noisy_gate_policy": partial(mixture, noisy_gate_policy="jitter"),
            "enable_expert_tensor": partial(mixture, enable_expert_tensor_parallelism=True),
            "ep_size is 4": lambda: start(mixture(4, 4)),
            "ep_size of 2 and 4": lambda: start(nn.Sequential(mixture(4, 2), mixture(4, 4))),
        }.items():
            with pytest.raises(ConfigError, match=text):
                make()
        with warnings.catch_warnings(record=True, action="always") as caught:
            PipelineModule([tied()] * 2, topology=topology.PipeDataParallelTopology(2, 1))
        assert ["copy of 'bias'" in str(each.message) for each in caught] == [True] * (not rank)

    ranks.run(work, 2)
