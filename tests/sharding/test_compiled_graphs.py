"""`torch.compile(model, fullgraph=True)` in stage 3, where the graph gathers and reduces."""

import copy
import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.sharding.partitioned.sharded_weights import ShardedWeights
from tests.support import compiling, ranks, small_models, toys
from tests.support.compiling import graph_count, whole
from tests.support.toys import Net, Training

EVEN = {"data": toys.sentences(18), "batch_size": 6}  # Two ranks get unequally many micro-batches.


@pytest.fixture(autouse=True)
def _partitioned(monkeypatch):
    monkeypatch.setitem(ranks.AUTOMATIC, "placement", "partitioned")


def compiled_model(training, **options):
    def losses(model, batch):
        return training.losses(whole(model, **options), batch)

    return replace(training, losses=losses)


def inside_a_function(training):
    return replace(training, losses=lambda model, batch: whole(training.losses)(model, batch))


def in_one_graph(training):
    def losses(model, batch):
        result = training.losses(model, batch)
        assert graph_count() == (dist.get_rank() == 0)
        return result

    return replace(training, losses=losses)


class Irregular(toys.Block):
    """It has a frozen layer, an unused one, a weight with two names, and its own checkpoint."""

    def __init__(self):
        super().__init__()
        self.norm.requires_grad_(False)
        self.unused, self.again = nn.Linear(2, 2), self.up

    def forward(self, hidden):
        hidden = checkpoint(super().forward, hidden, use_reentrant=False)
        return hidden + self.again(hidden)[..., : toys.WIDTH] / 8


def irregular():
    model = Net()
    model.blocks = nn.ModuleList(Irregular() for _ in range(2))
    return model


def decoder(make):
    return Training(make, losses=small_models.next_token_loss, **EVEN)


CASES = {
    "irregular": (compiled_model, Training(irregular, **EVEN)),
    "lora": (inside_a_function, decoder(lambda: small_models.with_lora(small_models.llama()))),
}


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_graph_trains_as_torch_does(case):
    compiled, training = CASES[case]
    toys.assert_close(in_one_graph(compiled(training)).with_shoal(2), training.with_torch())


@pytest.mark.slow
def test_mixed_precision_has_the_bits_of_the_uncompiled_model_in_shared_memory():
    training = Training(
        lambda: nn.Sequential(*(nn.Linear(7, 7) for _ in range(3))),
        losses=lambda model, batch: [(model(batch / 50).float().square().mean(), 1.0)],
        **EVEN,
    )
    actual = in_one_graph(compiled_model(training.but(precision="bf16"))).with_shoal(2)
    toys.assert_identical(actual, training.but(precision="bf16", placement="shared").with_shoal(1))


def deep():
    model = Net()
    model.blocks = nn.ModuleList(toys.Block() for _ in range(8))
    return model


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_holds_the_weights_and_gradients_of_only_a_few_blocks(backend):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(deep)
        live, events = {"buffers": [], "copies": [], "gradients": []}, []
        peaks = dict.fromkeys(live, 0)

        def note(kind, tensors):
            live[kind] += [(StorageWeakRef(t.untyped_storage()), t.nbytes) for t in tensors]
            held = {storage.cdata: size for storage, size in live[kind] if not storage.expired()}
            peaks[kind] = max(peaks[kind], sum(held.values()))
            events.append(kind[0])

        def spy(owner, name, kind, select):
            real = getattr(owner, name)
            setattr(owner, name, lambda *a: (result := real(*a), note(kind, select(a, result)))[0])

        spy(BucketWeights, "all_gather", "buffers", lambda arguments, _: arguments[1:2])
        spy(ShardedWeights, "copy_for_graph", "copies", lambda _, copies: copies)
        for parameter in model.blocks.parameters():
            parameter.register_hook(lambda gradient: note("gradients", [gradient]))
        loss = whole(model, backend=backend)(toys.sentences(2, seed=rank))
        engine.backward(loss, 1)
        engine.step()
        block = sum(parameter.nbytes for parameter in model.blocks[0].parameters())
        order = "".join(kind for kind, _ in itertools.groupby(e for e in events if e != "b"))
        return {kind: peak / block for kind, peak in peaks.items()}, order, engine.state_dict()

    def train_eagerly(rank):
        model, engine = toys.start(deep, placement="shared")
        toys.take_step(model, engine)
        return engine.state_dict()

    (peaks, order, weights), _ = ranks.run(train, 2, limit=170)
    # Of eight blocks. Buffers are padded to twice a block, and are the root's and three blocks'.
    assert peaks["buffers"] < 7 and 1 <= peaks["copies"] <= 3 and 1 <= peaks["gradients"] <= 3, (
        peaks
    )
    assert order == "cg" * 8
    torch.testing.assert_close(weights, ranks.run(train_eagerly, 2)[0])


@pytest.mark.medium
def test_ranks_may_compile_different_graphs_or_none():
    def route(blocks, hidden, tokens):
        for index in [2, 0, 0] if len(tokens) == 1 else [1]:
            hidden = blocks[index](hidden)
        return hidden

    def train(rank, compiled):
        model, engine = toys.start(lambda: Net(route=route))
        run = whole(lambda tokens: model(tokens)) if compiled else model
        tokens = toys.sentences(1 + rank)
        for _ in range(2):
            loss = run(tokens)
            dist.all_reduce(loss.detach().clone())  # Both have run one pass.
            engine.backward(loss, 1)
            engine.step()
        if rank == 0:
            with torch.no_grad():
                loss = run(tokens)
        engine.barrier()
        return loss.item(), engine.state_dict()

    actual, expected = (ranks.run(partial(train, compiled=each), 2) for each in (True, False))
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_a_compiled_model_follows_freezing_gathering_copying_and_closing():
    def use(rank, compiled):
        model, engine = toys.start(lambda: nn.Sequential(toys.Block(), toys.Block()))
        run, results = whole(model) if compiled else model, []
        inputs = torch.randn(3, toys.WIDTH, requires_grad=True)
        for is_trained in (False, True):
            model[0].up.requires_grad_(is_trained)
            results += torch.autograd.grad(run(inputs).sum(), inputs)
            stale = run(inputs).sum()
            engine.backward(run(inputs).square().mean())
            results.append(engine.step().grad_norm)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(stale, inputs)
        engine.barrier()
        if compiled and rank == 0:
            with pytest.raises(shoal.ShoalError, match="cannot return them"):
                torch.autograd.grad(run(inputs).sum(), model[0].up.weight, allow_unused=True)
        twin = copy.deepcopy(model)
        with engine.gathered(writable=True):
            nn.init.zeros_(model[1].down.weight)
            results.append(run(inputs))
        engine.close()
        return [*results, run(inputs), twin(inputs)]

    actual, expected = (ranks.run(partial(use, compiled=each), 2, 120) for each in (True, False))
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_what_a_graph_cannot_hold_breaks_it_or_is_refused():
    def other_block(blocks, hidden, tokens):
        return blocks[0](hidden) + blocks[1].down.bias

    def train(rank):
        compiling.prepare()
        model, _ = toys.start(offload=shoal.Offload(optimizer="host", weights=True))  # It shards.
        for edit in (lambda weight: weight.data.mul_(2), lambda weight: weight.detach()[0].zero_()):
            hook = lambda layer, inputs, edit=edit: (edit(layer.weight), inputs)[1]  # noqa: E731
            with model.blocks[0].up.register_forward_pre_hook(hook):  # noqa: SIM117
                with pytest.raises(Exception, match="Forward edits a block's 'weight'"):
                    whole(model)(toys.sentences(2))
        model, _ = toys.start(offload=shoal.Offload(activations=True))
        with pytest.raises(Exception, match=r"let Config\(compile=True\) compile the blocks"):
            whole(model)(toys.sentences(2))

    ranks.run(train, 1)
    training = Training(lambda: Net(route=other_block), **EVEN)
    toys.assert_close(
        compiled_model(training, fullgraph=False).with_shoal(2), training.with_torch()
    )
