"""A script that is stopped anywhere and run again ends as one that never stopped."""

import logging
import shutil
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import random_split

import shoal
from tests.support import SAVED, ranks, toys

DATA, OTHER = toys.sentences(5), toys.sentences(4, seed=2)


class Stopped(Exception):
    pass


class Run:
    """What the scripts share. It stops after so many saves."""

    def __init__(self, folder, saves=None, rate=0.01, scheduler=None, **options):
        torch.manual_seed(0)
        self.model, self.folder, self.saves = toys.Net(dropout=0.1), folder, saves
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate, **options)
        scheduler = scheduler and scheduler(self.optimizer)
        self.engine = shoal.Engine(self.model, self.optimizer, scheduler=scheduler)
        next(self.engine.batches(OTHER, 2, 2))  # A look at some data.
        self.loaded = self.engine.load(folder)

    def train(self, data=DATA, epochs=1, saves_inside=True, **extra):
        for micro_batches in self.engine.batches(data, 3, 1, epochs=epochs):
            noise = torch.rand(())  # From the script's own generator.
            for batch in micro_batches:
                self.engine.backward(self.model(batch) * noise)
            self.stats = self.engine.step()
            if saves_inside:
                self.save(**extra)

    def save(self, **extra):
        self.engine.save(self.folder, extra=extra, keep=1)
        self.saves = self.saves and self.saves - 1
        if self.saves == 0:
            raise Stopped

    def done(self):
        return self.loaded.extra["done"] if self.loaded else 0


def one_call(run):
    run.train(epochs=2)
    run.save()


def a_call_for_each_epoch(run):
    for _ in range(3):
        run.train()
    run.save()


def from_the_saved_epoch(run):
    for epoch in range(run.done(), 3):
        run.train(done=epoch)
        run.save(done=epoch + 1)


def from_the_engines_count(run):
    for _ in range(run.engine.epoch_count, 3):
        run.train()
        run.save()


def as_many_as_are_left(run):
    for _ in range(3 - run.engine.epoch_count):
        run.train(saves_inside=False)
        run.save()


def as_many_as_a_variable_says(run):
    done = run.loaded.extra["done"] if run.loaded else 0
    left = 3 - done
    for epoch in range(left):
        run.train(saves_inside=False)
        run.save(done=done + epoch + 1)


def with_a_difference_that_is_not_of_progress(run, total=5, warm_up=2):
    def loop(epochs, progress_bar):
        for _ in range(epochs):
            run.train()

    progress_bar = {"total": 6 - run.engine.step_count}
    epochs = total - warm_up
    loop(epochs, progress_bar)


def with_edits_and_snapshots(run):
    for epoch in range(3):
        run.train(saves_inside=False)
        run.engine.save(folder := run.folder.with_name(f"{run.folder.name}-{epoch}"), keep=1)
        assert [path.name[:13] for path in folder.glob("step-*")] == [f"step-{2 * epoch + 2:08}"]
        with run.engine.gathered(writable=True), torch.no_grad():
            run.model.head.weight.mul_(0.5)
        run.save()


def with_new_samples_for_each_epoch(run):
    for epoch in range(3):
        run.train(DATA.roll(epoch if run.engine.epoch_count <= epoch else 4, 1), saves_inside=epoch)


def while_epochs_are_left(run):
    epoch = run.done()
    while epoch < 3:
        run.train(saves_inside=False)
        run.save(done=(epoch := epoch + 1))


def with_work_between_epochs(run):
    for _ in range(1, 4):
        run.train(saves_inside=False)
        run.optimizer.param_groups[0]["lr"] *= 0.5
        torch.rand(3)
        run.save()
        run.optimizer.param_groups[0]["weight_decay"] *= 3
        torch.rand(2)
        run.save()


def two_phases(run):
    run.train()
    run.train(OTHER)
    run.train()


def guarded_phases(run):
    if run.engine.step_count < 2:
        run.train(saves_inside=False)
        run.save()
    if run.engine.step_count < 4:
        run.train(saves_inside=False)
        run.save()


def the_rest_of_the_files(run):
    for number, data in list(enumerate([DATA, DATA.flip(1), DATA.roll(1, 1)]))[run.done() :]:
        run.train(data, done=number)


SCRIPTS = [
    one_call,
    a_call_for_each_epoch,
    from_the_saved_epoch,
    from_the_engines_count,
    as_many_as_are_left,
    as_many_as_a_variable_says,
    with_a_difference_that_is_not_of_progress,
    with_edits_and_snapshots,
    with_new_samples_for_each_epoch,
    while_epochs_are_left,
    with_work_between_epochs,
    two_phases,
    guarded_phases,
    the_rest_of_the_files,
]


def execute(script, folder, saves=None, **options):
    """The steps and the weights, or None if it was stopped."""
    run = Run(folder, saves, **options)
    try:
        script(run)
        return run.engine.step_count, run.engine.state_dict()
    except Stopped:
        return None
    finally:
        run.engine.close()


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    toys.assert_same_tensors(actual[1], expected[1])


def stop_everywhere(scripts, folder, rank):
    results = []
    for script in scripts:
        name = folder / script.__name__
        results.append(expected := execute(script, name / "whole"))
        assert_same(execute(script, name / "whole"), expected)  # Run again after its end.
        saves = 1
        while not execute(script, name / str(saves), saves):
            execute(script, name / str(saves), 2)
            assert_same(execute(script, name / str(saves)), expected)
            saves += 1
        assert saves > 2
    return results


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_is_stopped_after_each_of_its_saves(tmp_path, script):
    ((steps, _),) = ranks.run(partial(stop_everywhere, [script], tmp_path), 1)[0]
    assert steps == (4 if script in (one_call, guarded_phases) else 6)


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
def test_the_same_on_more_ranks(tmp_path, placement):
    alone, results = (
        ranks.run(partial(stop_everywhere, SCRIPTS[:3], tmp_path / str(size)), size, 170)[0]
        for size in (1, 3)
    )
    list(map(assert_same, results, alone))


@pytest.mark.medium
def test_more_epochs_or_other_data_train_on(tmp_path, placement):
    def epochs(count):
        return lambda run: (run.train(epochs=count), run.save())

    def loops(count):
        def script(run):
            for _ in range(count):
                run.train()

        return script

    def work(rank):
        expected = execute(epochs(3), tmp_path / "whole")
        for number, scripts in enumerate([(epochs(1), epochs(3)), (loops(2), loops(3))]):
            for script in scripts:
                actual = execute(script, tmp_path / str(number))
            assert_same(actual, expected)
        assert execute(epochs(2), tmp_path / "whole")[0] == 6

        def tune(run):
            run.train(DATA.flip(0))
            run.save()

        assert [execute(tune, tmp_path / "whole")[0] for _ in range(2)] == [8, 8]

    ranks.run(work, 2)


def test_a_loop_that_may_be_over_what_is_left_is_refused(tmp_path):
    def loop(run, epochs):
        for _ in range(epochs):
            run.train()

    def script(run):
        loop(run, 3 - run.engine.epoch_count)

    def work(rank):
        execute(script, tmp_path, saves=1)
        execute(script, tmp_path, saves=2)  # No epoch was finished, so both readings agreed.
        with pytest.raises(shoal.ConfigError, match=r"range\(engine.epoch_count, epochs\)"):
            execute(script, tmp_path)
        assert execute(from_the_engines_count, tmp_path)[0] == 6

    ranks.run(work, 1)


DRAWS = {
    "a split": lambda **source: random_split(DATA, [4, 1], **source)[0],
    "samples": lambda **source: torch.randint(9, DATA.shape, **source),
}


@pytest.mark.medium
@pytest.mark.parametrize("saves", [1, 3])
@pytest.mark.parametrize("draw", DRAWS)
def test_data_that_is_drawn_after_the_load_is_refused_unless_it_is_the_same(tmp_path, draw, saves):
    def work(rank):
        def drawn(run, **source):
            data = DRAWS[draw](**source)
            for _ in range(run.engine.epoch_count, 3):
                run.train(data)

        def seeded(run):
            drawn(run, generator=torch.Generator().manual_seed(1))

        for script in (drawn, seeded):
            execute(script, tmp_path / script.__name__, saves)
        with pytest.raises(shoal.ConfigError, match=r"before load\(\)"):
            execute(drawn, tmp_path / "drawn")
        assert_same(execute(seeded, tmp_path / "seeded"), execute(seeded, tmp_path / "whole"))

    ranks.run(work, 2)


@pytest.mark.parametrize("saved", ["in-epoch-2", "after-epoch-2"])
@pytest.mark.parametrize("start", ["from the top", "from the saved epoch"])
def test_format_1_resumes_at_the_right_sample(tmp_path, saved, start):
    """That release saved them in `for epoch in range(3)` around batches(range(7), 3, 1)."""
    shutil.copytree(SAVED / "format-1-loops" / saved, tmp_path / "run")

    def work(rank):
        model = torch.nn.Linear(1, 1)
        engine = shoal.Engine(model, torch.optim.SGD(model.parameters(), lr=0.1))
        engine._loader.warn_of_changes = lambda: None  # This may be another CPU.
        extra, seen = engine.load(tmp_path / "run").extra, []
        for _ in range(0 if start == "from the top" else extra["done"], 3):
            for micro_batches in engine.batches(range(7), 3, 1):
                seen += map(int, micro_batches)
                engine.step()
        assert seen == extra["samples to come"]

    ranks.run(work, 1)


SCHEDULES = {
    "none": (None, None),
    "unchanged": (partial(lr_scheduler.ExponentialLR, gamma=0.9),) * 2,
    "another function": [
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step, n=n: 1 - step / n) for n in (2, 9)
    ],
    "longer": [partial(lr_scheduler.CosineAnnealingLR, T_max=steps) for steps in (2, 9)],
}


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 1, 3])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_changed_hyperparameter_takes_effect(tmp_path, placement, schedule, size):
    before, after = SCHEDULES[schedule]

    def work(rank):
        logged = []
        logging.getLogger("shoal").warning = lambda text, *_: logged.append(text)
        execute(Run.train, tmp_path, rate=0.1, scheduler=before, eps=1e-3)
        Run(tmp_path, rate=0.1, scheduler=before, eps=1e-3).engine.close()
        assert not logged
        if schedule == "another function":
            (run := Run(tmp_path, rate=0.1, scheduler=after, eps=1e-3)).engine.close()
            assert run.optimizer.param_groups[0]["lr"] == 0.1 * (1 - 2 / 9)
        run = Run(tmp_path, rate=0.01, scheduler=after, weight_decay=0.5, eps=1e-3)
        return {k: v for k, v in run.optimizer.param_groups[0].items() if k != "params"}, logged

    optimizer = torch.optim.AdamW(toys.Net().parameters(), lr=0.01, weight_decay=0.5, eps=1e-3)
    scheduler = after and after(optimizer)
    for _ in range(2):
        optimizer.step()
        scheduler and scheduler.step()
    (group, logged), *others = ranks.run(work, size)
    assert others == [(group, [])] * (size - 1)
    assert group == {name: optimizer.param_groups[0][name] for name in group}
    assert "lr from 0.1 to 0.01" in " ".join(logged) and "weight_decay" in " ".join(logged)
    assert ("T_max from 2 to 9" in " ".join(logged)) == (schedule == "longer")


class Averaging(torch.optim.SGD):
    total = 0.0

    def step(self):
        self.total += 1
        self.param_groups[0]["lr"] = 0.1 / self.total
        super().step()

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
        super().load_state_dict(state)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_what_an_optimizer_adds_to_its_state_dict_is_resumed(tmp_path, precision):
    def work(rank):
        def start():
            optimizer = lambda model: Averaging(model.parameters(), momentum=0.9)  # noqa: E731
            return toys.start(optimizer=optimizer, precision=precision)

        (model, engine), (reference, resumed) = start(), start()
        toys.take_step(model, engine)
        engine.save(tmp_path)
        resumed.load(tmp_path)
        assert toys.take_step(reference, resumed) == toys.take_step(model, engine)
        toys.assert_same_tensors(resumed.state_dict(), engine.state_dict())

    ranks.run(work, 1)
