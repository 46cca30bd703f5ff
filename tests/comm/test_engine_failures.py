"""Dead, stuck, interrupted and mismatched ranks."""

import os
import signal
import sys
import time
from functools import partial, partialmethod

import pytest
import torch
from torch import nn

import shoal
from shoal.comm.control.group import ControlGroup
from tests.support import groups, ranks, toys
from tests.support.toys import Net

pytestmark = pytest.mark.usefixtures("placement")

VICTIM = 1


def die(note):
    note.write_text(repr(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)


def survive(work):
    try:
        work()
    except shoal.RankFailure as failure:
        return time.monotonic(), failure
    pytest.fail("the failure went unnoticed")


def assert_named_within_a_second(results, victim, note):
    assert results.pop(victim) is None
    for result in results:
        assert not isinstance(result, ranks.Raised), result.trace
        noticed, failure = result
        assert failure.ranks == [victim]
        assert [(each.rank, each.cause) for each in failure.faults] == [(victim, "died")]
        assert f"Rank {victim} (pid" in str(failure) and "died" in str(failure)
        assert noticed - float(note.read_text()) < 1


def use_an_engine():
    toys.shrink_thresholds()
    model, engine = toys.start(partial(nn.Linear, 70, 70))
    engine.backward(model(torch.ones(70)).sum())
    engine.step()
    engine.state_dict()
    with engine.gathered(writable=True):
        engine.all_reduce(torch.ones(3))
    engine.zero_grad()


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.slow
def test_a_rank_killed_before_any_control_all_gather(tmp_path):
    note, segments = tmp_path / "death", set(os.listdir("/dev/shm"))

    def live(rank, victim, fatal_call):
        calls = []

        def counting(*arguments, call):
            calls.append(None)
            if rank == victim and len(calls) == fatal_call:
                time.sleep(0.05 * (fatal_call == 1))  # Rank 0 first sends the segment.
                die(note)
            return call(*arguments)

        for name in ("all_gather", "sum"):
            setattr(ControlGroup, name, partialmethod(counting, call=getattr(ControlGroup, name)))
        return survive(use_an_engine) if fatal_call else use_an_engine() or len(calls)

    count = ranks.run(partial(live, victim=None, fatal_call=0), 3)[0]
    assert count > 20
    for call in range(2, count + 1):
        victim = call % 3
        results = ranks.outcomes(partial(live, victim=victim, fatal_call=call), 3)
        assert_named_within_a_second(results, victim, note)
    assert set(os.listdir("/dev/shm")) <= segments


@pytest.mark.parametrize("delay", [0.05, 0.083, 0.117, 0.151, 0.19])
def test_a_rank_killed_at_some_moment_of_training(tmp_path, delay):
    note = tmp_path / "death"

    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start()
        if rank == VICTIM:
            signal.signal(signal.SIGALRM, lambda *_: die(note))
            signal.setitimer(signal.ITIMER_REAL, delay)
        return survive(lambda: [toys.take_step(model, engine) for _ in range(10**5)])

    assert_named_within_a_second(ranks.outcomes(train, 3), VICTIM, note)


@pytest.mark.parametrize("slow", ["forward", "backward"])
def test_a_survivor_detects_a_death_in_the_middle_of_a_long_pass(tmp_path, slow):
    note = tmp_path / "death"

    class Slow(nn.Linear):
        def forward(self, inputs):
            time.sleep(0.1 * (slow == "forward"))
            outputs = super().forward(inputs)
            outputs.register_hook(lambda _: time.sleep(0.1 * (slow == "backward")))
            return outputs

    def train(rank):
        model, engine = toys.start(lambda: nn.Sequential(*(Slow(2, 2) for _ in range(40))))
        if rank == VICTIM:
            time.sleep(0.3)
            die(note)
        return survive(lambda: engine.backward(model(torch.ones(2)).sum()))

    assert_named_within_a_second(ranks.outcomes(train, 2), VICTIM, note)


@pytest.mark.medium
def test_a_data_worker_does_not_keep_a_dead_rank_alive(tmp_path):
    note = tmp_path / "death"

    def train(rank):
        _, engine = toys.start()
        if rank == VICTIM:
            if os.fork() == 0:
                time.sleep(2)
                os._exit(0)
            die(note)
        return survive(engine.barrier)

    assert_named_within_a_second(ranks.outcomes(train, 2), VICTIM, note)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "stall", [partial(time.sleep, 60), partial(signal.raise_signal, signal.SIGSTOP)]
)
def test_a_stuck_rank_is_named_at_the_timeout(stall, placement):
    def train(rank):
        model, engine = toys.start(timeout=2)
        started = time.monotonic()  # Ahead of the barrier, so before any rank's wait.
        engine.barrier()
        if rank == 2:
            stall()
        noticed, failure = survive(lambda: toys.take_step(model, engine))
        with pytest.raises(shoal.RankFailure):
            engine.barrier()
        return noticed - started, failure

    with ranks.Job(train, 4) as job:
        for waited, failure in map(job.result, (0, 1, 3)):
            assert 1.5 < waited < 6 and failure.ranks == [2]
            assert "did not arrive in time" in str(failure)
            assert "last call was barrier() at " in str(failure)
            where = {"shared": "step() at toys.py", "partitioned": "a wait for the weights"}
            assert f"was in {where[placement]}" in str(failure)


@pytest.mark.medium
@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_joins_is_named(absent):
    with ranks.Job(lambda r: time.sleep(60) if r == absent else toys.start(timeout=1), 3) as job:
        for rank in {0, 1, 2} - {absent}:
            assert job.result(rank).error.ranks == [absent]


def test_a_rank_with_fewer_steps_is_named():
    def train(rank):
        model, engine = toys.start()
        for _ in range(4 + rank):
            toys.take_step(model, engine)

    finished, raised = ranks.outcomes(train, 2)
    assert finished is None and raised.error.ranks == [0]
    assert "exited while others waited" in str(raised.error)


def test_a_rank_may_continue_after_the_others_end():
    def train(rank):
        model, engine = toys.start()
        toys.take_step(model, engine)
        time.sleep(0.5 * (rank == 0))
        return model(toys.sentences(2)).item()

    first, second = ranks.run(train, 2)
    assert first == second


def test_an_uncaught_exception_reaches_the_others():
    def train(rank):
        _, engine = toys.start()
        if rank == VICTIM:
            return sys.excepthook(ValueError, ValueError("bad sample"), None)
        return survive(engine.step)[1]

    failure = ranks.run(train, 2)[0]
    assert failure.ranks == [VICTIM] and "raised ValueError: bad sample" in str(failure)


def test_ctrl_c_ends_a_wait_and_tells_the_others(tmp_path):
    def train(rank):
        _, engine = toys.start()
        if rank == VICTIM:
            ranks.wait_until((tmp_path / "interrupted").exists)
        else:
            ranks.signal_when_blocked(signal.default_int_handler)
        try:
            engine.step()
        finally:
            (tmp_path / "interrupted").touch()

    interrupt, failure = ranks.errors(train, 2)
    assert isinstance(interrupt, KeyboardInterrupt)
    assert failure.ranks == [0] and "KeyboardInterrupt" in str(failure)


def test_a_lone_rank_can_start_over_after_an_interrupted_step():
    class Interrupted(torch.optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    def train(rank):
        model, engine = toys.start(optimizer=lambda model: Interrupted(model.parameters()))
        with pytest.raises(KeyboardInterrupt):
            toys.take_step(model, engine)
        engine.close()
        return toys.take_step(model, shoal.Engine(model, toys.sgd(model)))

    assert ranks.run(train, 1) == ranks.run(lambda rank: toys.take_step(*toys.start()), 1)


def test_a_waiting_rank_sleeps():
    def wait(rank):
        _, engine = toys.start()
        time.sleep(rank)
        before = time.process_time()
        engine.barrier()
        return time.process_time() - before

    assert ranks.run(wait, 2)[0] < 0.1


@pytest.mark.parametrize(
    ("odd", "usual", "words"),
    [
        (lambda e, _: e.state_dict(), lambda e, _: e.step(), ["rank 0: state_dict() at "]),
        (
            lambda _, e: e.step(),
            lambda e, _: e.step(),
            ["step() of engine 2", "ranks 1, 2: step()"],
        ),
        (lambda e, _: e.all_reduce(1, "max"), lambda e, _: e.all_reduce(1), ["'max'", "'sum'"]),
    ],
)
def test_different_calls(odd, usual, words):
    def train(rank):
        (usual if rank else odd)(toys.start()[1], toys.start()[1])

    for error in ranks.errors(train, 3):
        assert isinstance(error, shoal.MismatchError)
        assert all(word in str(error) for word in words), error


def with_state(model):
    optimizer = toys.sgd(model)
    model(toys.sentences(1)).backward()
    optimizer.step()
    return optimizer


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"model": partial(Net, tied=False)}, "'embedding.weight' = 'head.weight' is"),
        ({"model": lambda: Net().double()}, "rank 1: torch.float64 of shape (53, 48)"),
        ({"model": lambda: Net().requires_grad_(False)}, "frozen"),
        ({"optimizer": toys.adamw}, "rank 1: AdamW"),
        ({"optimizer": with_state}, "rank 0: empty"),
        ({"seed": 1}, "seed is\n  rank 0: 0\n  rank 1: 1"),
    ],
)
def test_ranks_built_differently(odd, words):
    def train(rank):
        with pytest.raises(shoal.MismatchError) as raised:
            toys.start(**(odd if rank else {}))
        assert words in str(raised.value)
        toys.take_step(*toys.start())

    ranks.run(train, 2)


def test_different_hyperparameters():
    def train(rank):
        model = Net()
        optimizer = toys.sgd(model)
        engine = shoal.Engine(model, optimizer)
        optimizer.param_groups[0]["lr"] = [0.1, 0.05][rank]
        toys.take_step(model, engine)

    for error in ranks.errors(train, 2):
        assert isinstance(error, shoal.MismatchError)
        assert "'lr' of group 0" in str(error) and "rank 1: 0.05" in str(error)


def test_ranks_that_cannot_share_memory():
    for error in groups.errors(lambda rank: toys.start(placement="shared"), "001"):
        assert isinstance(error, shoal.ConfigError)
        assert "different hosts (ranks 0, 1; rank 2)" in str(error)
