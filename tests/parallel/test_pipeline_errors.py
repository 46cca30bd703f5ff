"""What a pipeline cannot serve raises on all ranks, with its name and the way out."""

import os
import signal
import time
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shoal
from shoal import Config, ConfigError, MismatchError, RankFailure, ShoalError
from shoal.parallel.pipeline import links, stage_pass
from tests.support import pipelines, ranks
from tests.support.pipelines import Case, Layer, Stack, assert_close, squared_error

BATCHES = list(torch.utils.data.DataLoader(pipelines.rows(8), 2))
AUXILIARY = []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"pipeline_parallel": 0}, "1 or more"),
        ({"pipeline_schedule": "zero_bubble"}, "only for a pipeline_parallel above 1"),
        ({"pipeline_parallel": 2, "pipeline_schedule": "gpipe"}, "'1f1b', 'interleaved' or"),
        ({"pipeline_parallel": 2, "pipeline_split": "blocks.1"}, "a list of names"),
        ({"pipeline_parallel": 3, "pipeline_split": ["a"]}, "2 stages for 3 ranks"),
        ({"pipeline_parallel": 2, "pipeline_split": [*"abc"]}, "one stage under '1f1b'"),
    ],
)
def test_settings(settings, words):
    with pytest.raises(ConfigError, match=words):
        Config(**settings)


def test_models_that_cannot_be_cut():
    def work(rank):
        for count, settings, words in [
            (2, {}, "has 2 repeated blocks, which is too few for 3 stages. Use fewer"),
            (4, {"pipeline_schedule": "interleaved"}, "6 stages, 2 for each"),
            (1, {}, "Put its layers in a ModuleList"),
            (4, {"pipeline_split": ["blocks.1", "last"]}, "'last', which is not .* 'blocks.3'"),
            (4, {"pipeline_split": ["blocks.2", "blocks.1"]}, "leaves a stage with no block"),
            (4, {"pipeline_parallel": 2}, "2, which does not divide the 3 ranks"),
        ]:
            with pytest.raises(ConfigError, match=words):
                shoal.Engine(
                    Stack(count=count), None, Config(**{"pipeline_parallel": 3} | settings)
                )

    ranks.run(work, 3)


class Leaking(Layer):
    def forward(self, x):
        AUXILIARY.append(x.square().mean())
        return super().forward(x)


class LeakingResult(Layer):
    def forward(self, x):
        AUXILIARY.append(result := super().forward(x))
        return result


def through_a_view(self, x):
    half = (x := x.clone())[:, :8]
    for block in self.blocks:
        half += block(x.clone())[:, :8]
    return x


def late_hook(self, x):
    result = self.in_order(x)
    x.register_hook(torch.neg)
    return result + x


def counting():
    model = Stack(lambda self, x: self.in_order(x * self.calls.add_(1).item()))
    model.register_buffer("calls", torch.zeros(()))
    return model


def with_leaked(model, batch):
    AUXILIARY.clear()
    return squared_error(model, batch)["loss"] + sum(each.mean() for each in AUXILIARY)


def reentrant(self, x):
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return x


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def with_penalty(model, batch):
    return squared_error(model, batch)["loss"] + sum(p.square().sum() for p in model.parameters())


def seldom(self, x):
    return self.in_order(x) + (x if len(x) == 1 else 0)


def by_rank(self, x):
    return self.in_order(x.sin() if torch.distributed.get_rank() else x.cos())


def failing(model, batch):
    return squared_error(model, batch)["loss"] + (1 / 0 if len(batch["x"]) == 1 else 0)


FAULTS = [
    (Case(lambda: Stack(late_hook)), "hook is registered after a pipeline's cut"),
    (Case(counting), "Stack.calls is updated between the blocks"),
    (Case(lambda: Stack(block=LeakingResult), with_leaked), "'blocks.0' has left .*AUXILIARY"),
    (Case(lambda: Stack(through_a_view)), "edited through another view"),
    (Case(lambda: Stack(block=Leaking), with_leaked), r"'blocks.0' has left .* `.*AUXILIARY\[0\]`"),
    (Case(lambda: Stack(reentrant)), "'blocks.\\d' crosses .* use_reentrant=False"),
    (
        Case(lambda: Stack(lambda self, x: Reversed.apply(x) + self.in_order(x))),
        "'clone' crosses .* from inside a block",
    ),
    (Case(Stack, with_penalty), "'blocks.0.gain' is on another pipeline stage.*weight_decay"),
    (Case(lambda: Stack(seldom)), "needs a result of 'first'.* Use it in every micro-batch"),
    (Case(lambda: Stack(by_rank)), "has reached 'sin', where an earlier stage ran 'cos'"),
    (Case(Stack, lambda model, batch: (model(batch["x"]),)), "must return the loss"),
    (Case(Stack, failing), "division by zero"),
    (
        Case(lambda: Stack(lambda self, x: checkpoint(self.in_order, x, use_reentrant=False))),
        "recomputed 'blocks.0', .* each block by itself",
    ),
]


@pytest.mark.medium
def test_faults_raise_on_all_ranks_and_leave_the_engine_usable(placement):
    def work(rank):
        stage_pass.ALWAYS_SENT = 0
        batches = [*BATCHES, *torch.utils.data.DataLoader(pipelines.rows(3), 2), *BATCHES]
        for case, words in FAULTS:
            model, engine = case.start(pipeline_parallel=2)
            with pytest.raises((ShoalError, ZeroDivisionError), match=words):
                engine.forward_backward(batches, lambda each: case.loss(model, each))  # noqa: B023
            with pytest.raises(ShoalError, match="gradient is incomplete"):
                engine.step()
            engine.close()
        case = Case(Stack)
        model, engine = case.start(pipeline_parallel=2)
        with pytest.raises((ShoalError, ZeroDivisionError)):
            engine.forward_backward(batches, lambda each: failing(model, each))
        engine.zero_grad()
        assert_close(case.take_steps(model, engine), case.with_torch())

    ranks.run(work, 4)


def test_the_plain_loop_and_different_inputs():
    def work(rank):
        model, engine = Case(Stack).start(pipeline_parallel=3)
        loss_fn = lambda batch: squared_error(model, batch)  # noqa: E731
        for backward in (engine.backward, torch.Tensor.backward):
            with pytest.raises(ShoalError, match=r"engine.forward_backward\(micro_batches"):
                backward(loss_fn(BATCHES[0])["loss"])
        with pytest.raises(MismatchError, match="different inputs"):
            loss_fn(BATCHES[rank])
        with pytest.raises(MismatchError, match="different inputs"):
            engine.forward_backward(BATCHES[rank : rank + 1], loss_fn)
        with pytest.raises(MismatchError, match="different numbers of micro-batches"):
            engine.forward_backward(BATCHES[rank:], loss_fn)
        with pytest.raises(ShoalError, match="Put this one in a list"):
            engine.forward_backward(BATCHES[0], loss_fn)
        teachers = {"One pipeline cannot": {"pipeline_parallel": 3}}
        teachers["give its Engine stage=0"] = {"placement": "partitioned"}
        for words, settings in teachers.items():
            kept = shoal.Engine(teacher := Stack(), None, Config(**settings))
            with pytest.raises(ShoalError, match=words):
                engine.forward_backward(BATCHES, lambda b: teacher(model(b["x"])).mean())
            kept.close()
        with pytest.raises(ShoalError, match=r"model.state_dict\(\)"):
            torch.save(model, os.devnull)

    ranks.run(work, 3)


def test_a_call_of_the_model_on_one_stage_is_named():
    def work(rank):
        links._LATE_SECONDS = 0.2
        model, engine = Case(Stack).start(pipeline_parallel=2)
        if rank == 0:
            model(BATCHES[0]["x"])
        engine.barrier()

    for error in ranks.errors(work, 2):
        assert "Rank 0 has called the model" in str(error) and "is in barrier()" in str(error)


def stop_in_stage_1(rank, stop, **settings):
    model, engine = Case(Stack).start(pipeline_parallel=4, **settings)
    calls = []

    def loss_fn(batch):
        calls.append(batch)
        if rank == 1 and len(calls) == 3:
            stop()
        return squared_error(model, batch)

    with pytest.raises(RankFailure) as failure:
        engine.forward_backward(BATCHES * 2, loss_fn)
    return failure.value.ranks, [fault.cause for fault in failure.value.faults]


def test_a_stage_that_dies_is_named_by_all_the_others():
    die = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    outcomes = ranks.outcomes(lambda rank: stop_in_stage_1(rank, die), 4)
    assert [outcomes[rank] for rank in (0, 2, 3)] == [([1], ["died"])] * 3


@pytest.mark.slow
def test_a_stage_that_hangs_is_named_and_not_those_that_wait_for_it():
    outcomes = ranks.outcomes(lambda r: stop_in_stage_1(r, lambda: time.sleep(9), timeout=3), 4)
    assert [outcomes[rank] for rank in (0, 2, 3)] == [([1], ["late"])] * 3


def test_tensors_that_escape_without_a_graph_raise_and_a_cache_does_not():
    def start(hook):
        model, engine = Case(Stack).start(pipeline_parallel=2)
        model.blocks[1].linear.register_forward_hook(lambda _, x, y: hook(y) and None)
        return model, engine

    def evaluate(model, engine):
        engine.forward_backward(BATCHES, lambda batch: model(batch["x"]))

    def call(model, engine):
        for batch in BATCHES:
            model(batch["x"])

    @torch.no_grad()
    def work(rank):
        for run in (evaluate, call):
            found, cache = {}, {}
            for hook in (AUXILIARY.append, lambda y: found.update(mean=y.mean())):  # noqa: B023
                with pytest.raises(ShoalError, match=r"'blocks.1' has left a tensor in"):
                    run(*start(hook))
            run(*start(lambda y: cache.setdefault(len(y), torch.ones(()))))  # noqa: B023

    ranks.run(work, 2)


def test_a_cache_cannot_be_kept_between_the_calls_of_a_loss_function():
    @torch.no_grad()
    def work(rank):
        model, engine = pipelines.family("llama").start(pipeline_parallel=2)
        generate = partial(model.generate, max_new_tokens=3, pad_token_id=0)
        with pytest.raises(
            ShoalError, match=r"'model.layers.0' is given the cache .* Generate bef"
        ):
            engine.forward_backward([torch.ones(1, 4).long()], generate)

    ranks.run(work, 2)
