"""`Config(compile=True)`: compiled blocks, and their schedule under a memory budget."""

import copy
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shoal
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from tests.support import compiling, ranks, small_models, toys
from tests.support.compiling import graph_count
from tests.support.toys import Net, Training

OFFLOAD = shoal.Offload(activations=True)
LEAST_GATHERED = 4 * (4096 + 3 * 12288)  # The padded root and three blocks, on two ranks.


def quickly(make, backend="aot_eager"):
    def made():
        compiling.prepare(backend)
        return make()

    return made


def deep(dropout=0.0):
    model = Net()
    model.blocks = nn.ModuleList(toys.Block(dropout) for _ in range(8))
    return model


def least_budget(make, tokens, **settings):
    """The engine names it, once the first block has shown that the weights leave no room."""
    model, engine = toys.start(make, compile=True, memory_budget=LEAST_GATHERED, **settings)
    with pytest.raises(shoal.ConfigError, match="for activations") as caught:
        model(tokens)
    engine.barrier()
    return int(re.search(r"Raise it to (\d+) or more", str(caught.value))[1])


class Watcher:
    """Follows the storages of gathered weights, and of what forward graphs save."""

    def __init__(self):
        self._compiled = None
        self.reset()

    def reset(self):
        self.live, self.peak, self.counts = {}, 0, Counter()

    def note(self, kind, tensors, given=()):
        self.counts[kind] += 1
        for tensor in filter(torch.is_tensor, tensors):
            address = tensor.untyped_storage().data_ptr()
            if all(
                x.untyped_storage().data_ptr() != address for x in filter(torch.is_tensor, given)
            ):
                self.live[StorageWeakRef(tensor.untyped_storage())] = (
                    tensor.untyped_storage().nbytes()
                )
        self.peak = max(self.peak, sum(n for each, n in self.live.items() if not each.expired()))

    def backend(self, graph, examples):
        from functorch.compile import make_boxed_func, nop
        from torch._dynamo.backends.common import aot_autograd

        def compile_forward(forward, _):
            def run(*inputs):
                self.note("forward", results := forward(*inputs), inputs)
                return results

            return make_boxed_func(run)

        compile = aot_autograd(fw_compiler=compile_forward, bw_compiler=nop)
        self._compiled = self._compiled or compile(graph, examples)  # All engines have one graph.
        return self._compiled


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("offload", [None, OFFLOAD])
def test_a_schedule_stays_within_its_budget_and_changes_no_bit(offload):
    def train(rank):
        toys.shrink_thresholds()
        watcher, all_gather = Watcher(), BucketWeights.all_gather
        BucketWeights.all_gather = lambda *a: watcher.note("gather", a) or all_gather(*a)
        make, tokens = quickly(lambda: deep(0.2), watcher.backend), toys.sentences(3, seed=rank)
        settings = {"placement": "partitioned", "offload": offload}
        least, runs = least_budget(make, tokens, **settings), []
        for budget in (least, least + 35_000, least + 230_000, None):
            watcher.reset()
            model, engine = toys.start(make, compile=True, memory_budget=budget, **settings)
            for _ in range(3):
                watcher.counts.clear()
                engine.backward(model(tokens))
                engine.step()
            assert not budget or budget / 2 < watcher.peak <= budget
            evicted = len(engine._model.compiled.schedule.evicted)
            runs.append(
                (evicted, *map(watcher.counts.get, ("forward", "gather")), engine.state_dict())
            )
        engine.backward(model(toys.sentences(5)))  # It is larger than the schedule allows for.
        assert watcher.counts["forward"] == 8 + (8 if offload else 16)
        engine.step()
        return runs

    evicted, forwards, gathers, weights = zip(*ranks.run(train, 2, 150)[0], strict=True)
    assert evicted[0] > evicted[1] > evicted[2] == evicted[3] == 0
    assert list(forwards) == [8 + count * (offload is None) for count in evicted]
    assert gathers[0] > gathers[2] > gathers[3] == 9  # Each unit once.
    for other in weights[1:]:
        toys.assert_same_tensors(other, weights[0])


def uneven_lengths(model, batch):
    batch = batch[:, : 3 + int(batch[0, 0]) % 5]
    return [(model(input_ids=batch, labels=batch).loss, 1.0)]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_decoder_with_a_cache_trains_as_torch_does():
    training = Training(
        quickly(small_models.llama), losses=uneven_lengths, config={"compile": True}
    )
    toys.assert_close(
        training.with_shoal(1), replace(training, model=small_models.llama).with_torch()
    )


class Embedding(toys.Block):
    """With threads, Inductor would sum its table's gradient with atomics."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.table = nn.Embedding(3, toys.WIDTH)

    def forward(self, hidden):
        return super().forward(hidden + self.table((hidden[..., 0] > 0).long()))


def with_tables():
    model = Net()
    model.blocks = nn.ModuleList(Embedding() for _ in range(3))
    return model


@pytest.mark.slow
def test_inductor_gives_the_same_bits_on_any_ranks_with_one_graph():
    def losses(model, batch):
        loss = model(batch[:, : 3 + int(batch[0, 0]) % 90])
        assert graph_count() == 1
        return [(loss, None)]

    data, config = toys.sentences(16, 99), {"compile": True, "precision": "bf16"}
    make = quickly(with_tables, "inductor")
    training = Training(make, losses=losses, data=data, batch_size=6, config=config)
    alone = ranks.run(training.on_rank, 1, limit=170, threads=2)[0]
    toys.assert_identical(
        ranks.run(training.but(placement="partitioned").on_rank, 2, 170, threads=2)[0], alone
    )


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, hidden):
        return self.norm(self.linear(hidden)).tanh()


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight, self.count = nn.Parameter(torch.ones(())), count
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.count(self.calls)
        return hidden * self.weight


@pytest.mark.medium
def test_a_graph_that_hides_its_write_to_a_buffer_runs_once():
    counts = [
        lambda calls: calls.data.add_(1),
        lambda calls: setattr(calls, "data", calls + 1),
        lambda calls: torch._foreach_add_([calls], 1),
    ]

    def train(rank):
        make = quickly(lambda: nn.Sequential(*map(Counting, counts)))
        model, engine = toys.start(make, compile=True)
        engine.backward(model(torch.ones(())))
        return [block.calls.item() for block in model]

    assert ranks.run(train, 1) == [[1, 1, 1]]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, hidden):
        return (hidden[:, None] * hidden[..., None] * self.weight).tanh().mean(-1)


@pytest.mark.medium
def test_the_budget_covers_longer_rows_and_two_passes_and_names_what_they_need():
    def train(rank):
        make = quickly(lambda: nn.Sequential(*(Attending() for _ in range(4))))

        def step(model, engine, rows, length, passes=1):
            for _ in range(2):
                inputs = torch.ones(rows, length, requires_grad=True)
                engine.backward(sum(model(inputs) for _ in range(passes)).mean())
            engine.step()
            return len(engine._model.compiled.schedule.evicted)

        def start():
            return toys.start(make, compile=True, memory_budget=budget)

        budget = 80_000
        model, engine = start()
        assert step(model, engine, 8, 8) == step(model, engine, 26, 8) == 0
        assert graph_count() == 1  # Though the first batch was square.
        assert step(model, engine, 2, 32) == 0 < step(model, engine, 2, 33, passes=4)
        with pytest.raises(shoal.ConfigError, match="Raise it") as caught:
            step(model, engine, 2, 104)
        budget = int(re.search(r"Raise it to (\d+) or more", str(caught.value))[1])
        step(*start(), 2, 104, passes=4)

    ranks.run(train, 1)


@pytest.mark.medium
def test_a_step_warns_if_the_compiled_blocks_were_bypassed():
    def train(rank):
        model, engine = toys.start(lambda: nn.Linear(2, 2), compile=True)
        engine.backward(model.forward(torch.ones(2)).sum())
        with pytest.warns(UserWarning, match="has compiled nothing"):
            engine.step()
        model, engine = toys.start(compile=True)
        model.blocks[1].compile()
        with pytest.warns(UserWarning, match="blocks.1 has been compiled again"):
            engine.step()

    ranks.run(train, 1)


@pytest.mark.medium
def test_buffers_hooks_and_copies_behave_as_without_compiling():
    def use(rank, compile):
        make = quickly(lambda: nn.Sequential(Normalising(), Normalising()))
        model, engine = toys.start(make, compile=compile)
        model[1].linear.register_forward_hook(lambda module, inputs, output: output.sin())
        inputs, twin = torch.randn(5, 4, requires_grad=True), copy.deepcopy(model)
        for _ in range(2):
            engine.backward(model(inputs).square().mean())
            engine.step()
        if compile:
            assert graph_count() == 2
            with pytest.raises(Exception, match=r"Drop either it or torch\.compile"):
                torch.compile(model, backend="eager", fullgraph=True)(inputs)
            twin = torch.compile(twin, backend="eager", fullgraph=True)
        state = engine.state_dict()
        engine.close()
        return state, twin(inputs), model(inputs[:2]), graph_count() - 3 * compile

    torch.testing.assert_close(*(ranks.run(lambda r, c=c: use(r, c), 1) for c in (True, False)))


def test_settings_that_cannot_work_are_refused():
    compiled = [{"compile": True, "memory_budget": 0}, {"compile": True, "expert_parallel": 2}]
    for settings in ({"memory_budget": 1}, {"compile": 1}, *compiled):
        with pytest.raises(shoal.ConfigError, match=list(settings)[-1]):
            shoal.Config(**settings)

    def start(rank):
        with pytest.raises(shoal.ConfigError, match=r"Drop either it or torch\.compile"):
            toys.start(lambda: torch.compile(Net(), backend="eager"), compile=True)
        with pytest.raises(shoal.ConfigError, match=f"weights. Raise it to {LEAST_GATHERED} "):
            toys.start(compile=True, memory_budget=1000, placement="partitioned")

    ranks.run(start, 2)
