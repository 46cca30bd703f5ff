"""Weights that the user reads are never silently sliced, rounded or partially updated."""

import copy
import io
import os
import signal

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import shoal
from shoal.sharding.optimizer_shards import OptimizerShards
from tests.support import families, ranks, small_models, toys

pytestmark = pytest.mark.usefixtures("placement")
each_size = pytest.mark.parametrize(
    "size", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))]
)


class Quantised(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.weight = nn.Parameter(torch.randint(-9, 9, (4, 4), dtype=torch.int8), False)
        self.scale = nn.Parameter(torch.rand(4))

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight.to(inputs.dtype)) * self.scale + self.bias


@each_size
def test_an_integer_weight_does_not_decide_the_input_dtype(size):
    inputs = torch.linspace(-1, 1, 8).view(2, 4)

    def run(rank):
        model, _engine = toys.start(Quantised, precision="bf16")
        return model(inputs).detach()

    torch.manual_seed(0)
    expected = Quantised().bfloat16()(inputs.bfloat16()).detach()
    torch.testing.assert_close(ranks.run(run, size), [expected] * size, atol=0, rtol=0)


@each_size
def test_fp32_values_reach_the_master_weights_unrounded(size):
    torch.manual_seed(1)
    wanted = toys.Net().state_dict()

    def edit(rank):
        for stage in (0, 2, 3):
            model, engine = toys.start(precision="bf16", stage=stage)
            with engine.gathered(writable=True):
                model.load_state_dict(wanted)
                assert model(toys.sentences(1)).isfinite()
            toys.assert_same_tensors(engine.state_dict(), wanted)
            assert torch.equal(model.head.weight, wanted["head.weight"].bfloat16())
            assert not toys.take_step(model, engine).skipped

    ranks.run(edit, size)


@each_size
def test_an_averaged_model_follows_the_fp32_average(size):
    def follow(rank):
        def average():
            return swa_utils.AveragedModel(
                model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999)
            )

        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        before = average()
        engine = shoal.Engine(
            model, torch.optim.SGD(model.parameters(), 1), shoal.Config(precision="bf16")
        )
        averages, by_hand = [before, average()], copy.deepcopy(model).requires_grad_(False)
        for step in range(11):
            for each in averages:
                each.update_parameters(model)
            by_hand.weight.mul_(0.999).add_(model.weight.detach(), alpha=0.001)
            engine.backward(-model.weight.sum() * (step == 0), weight=1)
            engine.step()
        torch.save(list(model.parameters()), io.BytesIO())
        engine.close()
        assert copy.deepcopy(model).weight.dtype == torch.bfloat16
        return [each(torch.ones(1)).item() for each in (*averages, by_hand)]

    for results in ranks.run(follow, size):
        assert results == pytest.approx([2 - 0.999**10] * 3, abs=2e-4)


def test_a_resized_embedding_is_named():
    def resize(rank):
        model, engine = toys.start(small_models.llama)
        with pytest.raises(shoal.ShoalError, match=r"shape of 'model.embed_tokens.weight'.*close"):
            model.resize_token_embeddings(64, mean_resizing=False)
            engine.backward(small_models.next_token_loss(model, toys.sentences(2))[0][0])

    ranks.run(resize, 2)


SPLITS = [("llama", 2, (2, 1, 1)), ("llama+lora", 3, (3, 1, 1)), ("mixtral", 4, (1, 1, 2))]


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(("family", "size", "degrees"), SPLITS, ids=str)
def test_a_parallel_model_gives_full_weights_or_raises(tmp_path, family, size, degrees):
    def work(rank):
        plain, batch = families.build(family), toys.sentences(2)
        model, engine = families.start(families.build(family), **families.degrees(*degrees))
        if rank == 0:
            toys.assert_same_tensors(model.state_dict(), plain.state_dict())
        with pytest.raises(shoal.ShoalError, match="only slices"):
            torch.save(list(model.parameters()), io.BytesIO())
        if degrees[0] > 1:
            with pytest.raises(shoal.ShoalError, match="only this rank's heads"):
                model(batch, output_attentions=True)
        penalty = 1e-9 * sum(p.square().sum() for p in model.parameters())
        with pytest.raises(shoal.ShoalError, match="only a slice"):
            engine.backward(model(batch, labels=batch).loss + penalty)
        engine.barrier()

        with engine.gathered():
            toys.assert_same_tensors(model.state_dict(), plain.state_dict())
            if rank == 0:
                model.save_pretrained(tmp_path)
                torch.testing.assert_close(model(batch).logits, plain(batch).logits)
        with pytest.raises(shoal.ShoalError, match="has been undone"), engine.gathered():
            if rank == 1:
                nn.init.ones_(next(p for n, p in model.named_parameters() if "down_proj" in n))
        with engine.gathered(writable=True), torch.no_grad():
            for parameter, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                parameter += 0.01 * (1 + rank) * theirs.cos()
                theirs += 0.01 * theirs.cos()
        toys.assert_same_tensors(engine.state_dict(), plain.state_dict())
        torch.testing.assert_close(model(batch).logits, plain(batch).logits, atol=1e-4, rtol=1e-4)
        engine.barrier()
        assert not families.take_steps(model, engine)[0].isnan().any()
        engine.close()
        torch.save(model.state_dict(), io.BytesIO())

    ranks.run(work, size, 120)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.cpu_only  # On an accelerator the step returns first. tests/devices has that case.
def test_a_model_that_a_dead_rank_left_partially_updated_is_refused(size):
    def train(rank):
        model, engine = toys.start(stage=2)
        toys.take_step(model, engine)
        if rank == 1:
            OptimizerShards.update = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(shoal.RankFailure):
            toys.take_step(model, engine)
        for use in (model.state_dict, engine.close, lambda: model(toys.sentences(1))):
            with pytest.raises(shoal.ShoalError, match=r"partially updated.*load the latest"):
                use()
        return "refused"

    assert ranks.outcomes(train, size) == ["refused", None, "refused"][:size]


def test_ctrl_c_lets_an_update_complete_and_an_optimizer_that_fails_midway_is_refused():
    class Halfway(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.zero_()
            raise MemoryError

    def train(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        model, engine = toys.start()
        toys.take_step(model, engine)
        expected, update = engine.state_dict(), OptimizerShards.update
        OptimizerShards.update = lambda *rest: (signal.raise_signal(signal.SIGINT), update(*rest))
        model, engine = toys.start()
        with pytest.raises(KeyboardInterrupt):
            toys.take_step(model, engine)
        engine.close()
        toys.assert_same_tensors(model.state_dict(), expected)

        OptimizerShards.update = update
        model, engine = toys.start(optimizer=lambda model: Halfway(model.parameters()))
        with pytest.raises(MemoryError):
            toys.take_step(model, engine)
        with pytest.raises(shoal.ShoalError, match="partially updated"):
            engine.close()

    ranks.run(train, 1)
