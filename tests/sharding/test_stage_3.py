"""Stage 3: parameters that are used outside their block, and sharded initialization."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.sharding.params import saved_tensors
from tests.support import ranks, small_models, toys
from tests.support.toys import Net, Training


@pytest.fixture(autouse=True)
def _partitioned(monkeypatch):
    monkeypatch.setitem(ranks.AUTOMATIC, "placement", "partitioned")


USES = [
    lambda p: (p.shape, p.dtype.itemsize, p.is_cpu, len(p), p.stride(), p.is_contiguous()),
    lambda p: (p.sum(), p.clone(), p.T, p.data, p[3, 4:9], p @ p.mT, 2 - p, list(p)[5]),
    lambda p: (
        p.tolist(),
        p.detach().cpu().numpy(),
        torch.cat([p, p]),
        torch.zeros_like(p).stride(),
    ),
    lambda p: (copy.deepcopy(p), pickle.loads(pickle.dumps(p)), p.double(), p.contiguous() * 1),
    lambda p: torch.autograd.grad(p.sin().sum(), [p]),
    lambda p: float(f"{p[0, 0]:.5f}"),
]


@pytest.mark.float64
def test_a_resharded_parameter_gives_what_an_ordinary_one_does():
    def use(rank):
        model, engine = toys.start()
        torch.manual_seed(0)
        weight, ordinary = model.blocks[1].up.weight, Net().to(engine.device).blocks[1].up.weight
        for each in USES[rank::2]:
            actual, expected = each(weight), each(ordinary)
            torch.testing.assert_close(actual, expected, atol=0, rtol=0)
        assert isinstance(weight, nn.Parameter) and type(copy.deepcopy(weight)) is nn.Parameter
        assert (
            str(weight)
            == "<parameter 'blocks.1.up.weight', sharded: torch.float32 of shape (70, 48)>"
        )
        assert weight.data_ptr() == weight.data_ptr() != model.blocks[0].up.weight.data_ptr()
        with (
            model.blocks[0].register_forward_pre_hook(lambda *_: weight.data_ptr()),
            pytest.raises(shoal.ShoalError, match=r"'blocks\.1\.up\.weight' is sharded"),
        ):
            model(toys.sentences(2).to(engine.device))
        with torch._C.DisableTorchFunctionSubclass():
            assert weight.sum().isnan()
        assert toys.take_step(model, engine).grad_norm > 0

    ranks.run(use, 2)


def use_other_blocks(blocks, hidden, tokens):
    hidden = blocks[0](hidden) + blocks[2].down.bias
    hidden = blocks[1].forward(hidden)
    return hidden * blocks[0].norm.weight + blocks[2].down(blocks[2].up(hidden))


class Recomputing(toys.Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.norm.requires_grad_(False)

    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=self.reentrant)


def recomputing(reentrant):
    model = Net()
    model.blocks = nn.ModuleList(Recomputing(reentrant) for _ in range(4))
    return model


def decayed(model, batch):
    return [(model(batch) + 1e-3 * sum(p.square().sum() for p in model.parameters()), 1.0)]


def recurrent():
    model = Net(route=lambda blocks, hidden, _: blocks[1](blocks[0](hidden)[0])[0])
    model.blocks = nn.ModuleList(nn.LSTM(48, 48, batch_first=True) for _ in range(2))
    return model


def attending():
    model = Net(route=lambda blocks, hidden, _: blocks(hidden))
    layer = nn.TransformerEncoderLayer(48, 4, 64, dropout=0.0, batch_first=True)
    model.blocks = nn.TransformerEncoder(layer, 3)
    return model


def normalised():
    model = Net()
    for block in model.blocks:
        nn.utils.parametrizations.weight_norm(block.up)
    return model


def embedding_outside(model, batch):
    return [(model(batch) + model.embedding(batch).sin().mean(), 1.0)]


def on_the_host(model, batch):
    with torch.autograd.graph.save_on_cpu():
        return [(model(batch), 1.0)]


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize(
    "training",
    [
        Training(lambda: Net(route=use_other_blocks)),
        Training(lambda: recomputing(True)),
        Training(lambda: recomputing(False)),
        Training(losses=decayed),
        Training(losses=on_the_host),
        Training(recurrent),
        Training(attending),
        Training(normalised),
        Training(losses=embedding_outside),
    ],
    ids=[
        "other blocks",
        "reentrant",
        "inner",
        "decay",
        "own hooks",
        "lstm",
        "encoder",
        "norm",
        "embedding",
    ],
)
def test_weights_that_are_used_in_unusual_places(training):
    result = training.with_shoal(3)
    toys.assert_close(result, training.with_torch())
    toys.assert_identical(result, training.but(placement="shared").with_shoal(2))


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_the_head_are_released_like_any_block(tied):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(lambda: Net(tied=tied))
        cache, seen = engine._model.placement._cache, {}
        weights = {"embedding": model.embedding.weight, "head": model.head.weight}

        def look(place):
            units = {cache._units[unit].name for unit in cache._gathered}
            unsharded = [name for name, each in weights.items() if type(each) is nn.Parameter]
            seen[place] = unsharded, units & {"embedding", "head"}

        for name in ("embedding", "blocks.0.up", "head"):
            model.get_submodule(name).register_forward_hook(lambda *_, name=name: look(name))
        model.blocks[1].up.weight.register_hook(lambda _: look("backward"))
        model.blocks[2].register_forward_pre_hook(lambda *_: weights["head"].data_ptr() and None)
        toys.take_step(model, engine)
        assert not model.head.weight._source._copies
        return seen

    seen = ranks.run(train, 2)[0]
    assert seen["blocks.0.up"] == seen["backward"] == ([], set())
    for name in ("embedding", "head"):
        assert seen[name][0] == (["embedding", "head"] if tied else [name])


def test_backward_still_refuses_an_activation_that_was_edited():
    def edit(blocks, hidden, tokens):
        return blocks[0](hidden).exp().add_(1)

    def train(rank):
        model, engine = toys.start(lambda: Net(route=edit))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            engine.backward(model(toys.sentences(2)))

    ranks.run(train, 2)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_forward_pass_that_raises_leaves_no_unit_unsharded(error):
    def train(rank, fail):
        model, engine = toys.start()
        if fail and rank == 1:

            def raising(*_):
                raise error

            with model.blocks[1].down.register_forward_hook(raising), pytest.raises(error):
                model(toys.sentences(2))
        engine.barrier()
        stats = [toys.take_step(model, engine) for _ in range(2)]
        assert all("sharded" in repr(parameter) for parameter in model.parameters())
        assert not shoal.job.job.state(saved_tensors._GatheredWeights)
        assert not torch._C._autograd._top_saved_tensors_default_hooks(True)
        return stats

    assert ranks.run(lambda r: train(r, True), 2) == ranks.run(lambda r: train(r, False), 2)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("where", ["in forward", "between steps", "through a kept view"])
def test_one_ranks_edit_through_data_is_never_silently_lost(where, stage):
    def train(rank):
        model, engine = toys.start(stage=stage)
        layer = model.blocks[1].up
        kept = model.state_dict()["blocks.1.up.weight"]
        if where == "in forward":
            layer.register_forward_pre_hook(
                lambda _, inputs: (layer.weight.data.mul_(1 + rank), inputs)[1]
            )
        elif rank == 1:
            (layer.weight.data if where == "between steps" else kept).mul_(2)
        with pytest.raises(shoal.ShoalError, match=r"blocks\.1\..* changed outside the engine"):
            if where == "in forward":
                engine.backward(model(toys.sentences(2)))
            engine.step()

    ranks.run(train, 2)


@pytest.mark.sweep
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_one_edited_element_is_found_in_the_step_of_the_edit(placement, size, is_frozen):
    def train(rank):
        model, engine = toys.start()
        layer = model.blocks[1].up.requires_grad_(not is_frozen)
        for _ in range(3):
            toys.take_step(model, engine)
        if rank == size - 1:
            layer.register_forward_pre_hook(
                lambda _, inputs: (layer.weight.data[3, 5].add_(1), inputs)[1]
            )
        with pytest.raises(shoal.ShoalError, match=r"blocks\.1\..* changed outside the engine"):
            toys.take_step(model, engine)

    ranks.run(train, size)


@pytest.mark.medium
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gathered_keeps_rank_zeros_edits_in_the_lower_stages(stage, precision):
    def edit(rank, **settings):
        model, engine = toys.start(precision=precision, **settings)
        toys.take_step(model, engine)
        with engine.gathered(writable=True), torch.no_grad():
            model.blocks[0].up.weight[3] += 1 + rank
        with pytest.raises(KeyError), engine.gathered(writable=True):
            nn.init.zeros_(model.head.weight)
            raise KeyError
        toys.take_step(model, engine)
        return engine.state_dict()

    actual = ranks.run(lambda rank: edit(rank, stage=stage), 2)[1]
    toys.assert_same_tensors(actual, ranks.run(lambda rank: edit(rank, placement="shared"), 2)[0])


@pytest.mark.parametrize("destroy", [False, True])
def test_one_rank_may_close_and_use_the_model_after_the_others_have_ended(destroy):
    def train(rank):
        model, engine = toys.start()
        toys.take_step(model, engine)
        expected = engine.state_dict()
        if rank == 0:
            time.sleep(0.3)
            engine.close()
            assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
            toys.assert_same_tensors(model.state_dict(), expected)
        if destroy:
            torch.distributed.destroy_process_group()

    ranks.run(train, 3)


def scaled_by_its_parent(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if isinstance(module, Net):
        for block in module.blocks:
            block.down.weight.data.mul_(0.5)
            block.norm.bias.data = torch.randn(toys.WIDTH)
            nn.init.orthogonal_(block.up.weight)


@pytest.mark.parametrize("make", [Net, small_models.llama, small_models.gpt2])
def test_an_init_function_gives_the_weights_that_it_does_in_shared_memory(make):
    def build(rank, placement):
        with torch.device("meta"):
            model = make()
        init = getattr(model, "_init_weights", scaled_by_its_parent)
        config = shoal.Config(placement=placement, precision="bf16")
        return shoal.Engine(model, toys.sgd(model), config, init=init).state_dict()

    expected = ranks.run(lambda rank: build(rank, "shared"), 1)[0]
    toys.assert_same_tensors(ranks.run(lambda rank: build(rank, "auto"), 3)[2], expected)


@pytest.mark.parametrize(
    "edit",
    [lambda w: w.div_(w.norm()), lambda w: w.std() > 1e-3 and w.mul_(0.1)],
    ids=["computes", "branches"],
)
def test_an_init_function_that_reads_a_finished_parameter_is_refused(edit):
    def init(module, reader):
        scaled_by_its_parent(module)
        if isinstance(module, reader):
            edit(next(m for m in module.modules() if isinstance(m, toys.Block)).up.weight)

    def build(rank):
        with torch.device("meta"):
            model = Net()
        with pytest.raises(
            shoal.ConfigError, match=r"'blocks\.0\.up\.weight'.* that it has finished"
        ):
            shoal.Engine(model, init=lambda module: init(module, Net))
        return shoal.Engine(model, init=lambda module: init(module, toys.Block)).state_dict()

    def build_alone(rank):
        with torch.device("meta"):
            model = Net()
        return shoal.Engine(model, init=lambda m: init(m, toys.Block)).state_dict()

    toys.assert_same_tensors(ranks.run(build, 3)[0], ranks.run(build_alone, 1)[0])


def test_a_copy_that_outlives_a_step_is_a_snapshot_and_is_freed_when_it_is_dropped():
    def train(rank):
        model, engine = toys.start()
        state, weight = model.state_dict(), model.blocks[0].up.weight
        assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
        old = state["blocks.0.up.weight"]
        toys.take_step(model, engine)
        inputs = torch.ones(48, device=engine.device, requires_grad=True)
        (gradient,) = torch.autograd.grad(((old @ inputs) @ weight).sum(), inputs)
        torch.testing.assert_close(gradient, weight.detach().sum(1) @ old)
        del state, old
        toys.take_step(model, engine)
        assert not weight._source._copies._all

    ranks.run(train, 2)


def test_an_edit_in_forward_that_begins_later_is_found_at_once():
    def train(rank):
        model, engine = toys.start()
        layer = model.blocks[1].up
        toys.take_step(model, engine)
        layer.register_forward_pre_hook(lambda _, inputs: (layer.bias.data.fill_(rank), inputs)[1])
        with pytest.raises(shoal.ShoalError, match=r"'blocks\.1\.up\.bias' changed outside"):
            toys.take_step(model, engine)

    ranks.run(train, 2)


@pytest.mark.cpu_only
def test_transforms_autocast_and_threads_work_or_raise_clear_errors():
    def use(rank):
        model, engine = toys.start(lambda: nn.Sequential(toys.Block(), toys.Block()))
        inputs = torch.randn(3, toys.WIDTH)
        torch.testing.assert_close(torch.vmap(model)(inputs), model(inputs))
        slope = torch.func.grad(lambda x: model(x).sum())
        with pytest.raises(shoal.ShoalError, match="or use stage 2"):
            slope(inputs)
        with engine.gathered():
            assert slope(inputs).isfinite().all()
        with pytest.warns(match="undoes stage 3"), torch.autocast("cpu"):
            model(inputs)
        engine.barrier()
        with ThreadPoolExecutor(1) as other, pytest.raises(shoal.ShoalError, match="Two threads"):
            model[0].up.register_forward_hook(lambda *_: other.submit(model[1], inputs).result())
            model(inputs)

    ranks.run(use, 2)
