"""Offload to disk, and to the host. On the CPU the latter makes the copies that a GPU would."""

import os
import signal
import warnings
from functools import partial

import psutil
import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shoal
from shoal import Offload
from shoal.sharding.params import saved_tensors
from tests.support import ranks, toys
from tests.support.cases import case, freeze_and_thaw, partly_frozen
from tests.support.toys import Net, Training, adamw, sgd


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("placement", "stage", "options"),
    [
        ("shared", 3, {"optimizer": "disk"}),
        ("partitioned", 0, {"optimizer": "disk"}),
        ("partitioned", 1, {"optimizer": "host"}),
        ("partitioned", 2, {"activations": True}),
        ("partitioned", 3, {"optimizer": "host"}),
        ("partitioned", 3, {"optimizer": "host", "weights": True}),
        ("partitioned", 3, {"optimizer": "disk", "weights": True, "activations": True}),
        ("auto", 3, {"optimizer": "disk", "weights": "disk"}),
        ("auto", 3, {"optimizer": "host", "weights": "disk"}),
        ("auto", 2, {"optimizer": "host", "overlap": True}),
        ("auto", 3, {"optimizer": "host", "weights": True, "overlap": True}),
    ],
    ids=str,
)
def test_offload_is_bit_identical(placement, stage, options, precision, tmp_path):
    training = case("skipped blocks", 0.2, optimizer=adamw, config={"clip_norm": 0.1})
    training = training.but(precision=precision)
    offload = Offload(**options, folder=tmp_path if "disk" in options.values() else None)
    # An accelerator's optimizer rounds differently from the host's.
    baseline = Offload(optimizer="host") if ranks.SIMULATED and offload.optimizer else None
    expected = training.but(offload=baseline).with_shoal(1)
    for size in (1, 3):
        offloaded = training.but(placement=placement, stage=stage, offload=offload)
        toys.assert_identical(offloaded.with_shoal(size), expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_weights_can_be_offloaded_alone_and_can_be_unfrozen(precision):
    training = Training(partly_frozen, adamw, before_step=freeze_and_thaw).but(precision=precision)
    offloaded = training.but(placement="partitioned", offload=Offload(weights=True))
    toys.assert_identical(offloaded.with_shoal(2), training.with_shoal(1))


def test_an_activation_comes_back_with_its_strides():
    class Checking(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden):
            context.save_for_backward(view := hidden.exp()[1:, :, 8:].expand(3, -1, -1))
            context.expected = view.clone(), view.stride(), view.storage_offset()
            return hidden.clone()

        @staticmethod
        def backward(context, gradient):
            (view,) = context.saved_tensors
            assert torch.equal(view, context.expected[0])
            assert (view.stride(), view.storage_offset()) == context.expected[1:]
            return gradient

    def route(blocks, hidden, tokens):
        return blocks[1](blocks[0](Checking.apply(hidden)))

    config = {"placement": "partitioned", "offload": Offload(activations=True)}
    Training(partial(Net, route=route), data=toys.sentences(8), config=config).assert_matches_torch(
        1
    )


def warmed_up(model):
    optimizer = optim.Adam(model.parameters(), eps=1e-4, amsgrad=True)
    torch.manual_seed(5)
    for parameter in model.parameters():
        parameter.data, parameter.grad = torch.randn(2, *parameter.shape) / 4
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


@pytest.mark.medium
@pytest.mark.parametrize("optimizer", [sgd, warmed_up, lambda m: optim.SGD(m.parameters(), 0.1)])
def test_the_disk_takes_other_state_and_unfrozen_parameters(optimizer, placement, tmp_path):
    config = {"offload": Offload(optimizer="disk", folder=tmp_path / "new"), "reproducible": False}
    training = Training(partly_frozen, optimizer, before_step=freeze_and_thaw, config=config)
    training.assert_matches_torch(2)


def wide():
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8)))


@pytest.mark.medium
@pytest.mark.cpu_only
def test_state_on_disk_takes_no_memory(placement, tmp_path):
    def train(rank, offload):
        model, engine = toys.start(wide, adamw, offload=offload)
        engine.backward(model(torch.ones(2048)).sum())
        engine.barrier()
        before = psutil.Process().memory_info().rss
        engine.step()
        return (psutil.Process().memory_info().rss - before) / (2 * 8 * 2048 * 2048 * 4)

    on_disk = Offload(optimizer="disk", folder=tmp_path)
    assert ranks.run(partial(train, offload=None), 1)[0] > 0.9
    assert ranks.run(partial(train, offload=on_disk), 1)[0] < 0.15


@pytest.mark.parametrize("when", ["at the start", "at an unfreeze"])
def test_a_full_disk_is_an_error_on_every_rank(when, placement, small_disk, tmp_path_factory):
    large_disk = tmp_path_factory.mktemp("large_disk")

    def train(rank):
        model = nn.Linear(600, 600).requires_grad_(when == "at the start")
        offload = Offload(optimizer="disk", folder=[large_disk, small_disk][rank])
        engine = shoal.Engine(model, adamw(model), shoal.Config(offload=offload))
        engine.backward(model.requires_grad_()(torch.ones(600)).sum())
        engine.step()

    for error in ranks.errors(train, 2):
        assert isinstance(error, shoal.ConfigError if when == "at the start" else shoal.ShoalError)
        assert f"in {small_disk}: No space left on device" in str(error)
    assert psutil.disk_usage(str(small_disk)).used == 0


def test_a_write_that_fails_is_an_error_on_every_rank_and_a_death_leaves_no_file(tmp_path):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(offload=Offload(optimizer="disk", folder=tmp_path))
        toys.take_step(model, engine)
        if rank == 1:
            os.pwritev = lambda _, memory, offset: os.write(os.open("/dev/full", os.O_WRONLY), b".")
        with pytest.raises(shoal.ShoalError, match="No space left on device"):
            toys.take_step(model, engine)
        os.kill(os.getpid(), signal.SIGKILL)

    assert ranks.outcomes(train, 2) == [None, None]
    assert not list(tmp_path.iterdir())


def test_the_inputs_of_all_checkpoints_but_the_last_are_offloaded():
    def route(blocks, hidden, tokens):
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden

    def train(rank):
        warnings.filterwarnings("ignore", "Offload to the host saves nothing")
        saved_tensors.SMALLEST_OFFLOADED, moved, copy = 1000, [], saved_tensors.HostCopy.__init__
        saved_tensors.HostCopy.__init__ = lambda *given: (
            moved.append(given[1].shape) or copy(*given)
        )
        options = {"placement": "partitioned", "offload": Offload(activations=True)}
        toys.take_step(*toys.start(partial(Net, 0.1, route), **options))
        return moved

    assert ranks.run(train, 1)[0] == [(2, 6, toys.WIDTH)] * 2


IMPOSSIBLE = {
    "use stage=3": lambda: shoal.Config(stage=2, offload=Offload(weights=True)),
    "GPUs cannot share memory": lambda: shoal.Config(placement="shared", device="cuda"),
    "folder must be": lambda: Offload(optimizer="disk"),
    "folder is only for": lambda: Offload(optimizer="host", folder="."),
    "optimizer must be None, 'host' or 'disk'": lambda: Offload(optimizer="cpu"),
    "sees [0-9]+ cuda device": lambda: toys.start(device="cuda:99"),
    "state of RAdam cannot be offloaded": lambda: toys.start(
        optimizer=lambda model: optim.RAdam(model.parameters()), offload=Offload(optimizer="host")
    ),
    "Cannot offload to .*: Not a directory": lambda: toys.start(
        offload=Offload(optimizer="disk", folder="/dev/null/state")
    ),
    "give Offload an optimizer too": lambda: toys.start(offload=Offload(weights=True)),
    "no repeated blocks": lambda: toys.start(
        partial(nn.Linear, 2, 2), offload=Offload(activations=True)
    ),
}


@pytest.mark.cpu_only
def test_impossible_settings_are_refused_with_a_remedy():
    def start(rank):
        with warnings.catch_warnings(action="ignore"):
            for words, mistake in IMPOSSIBLE.items():
                with pytest.raises(shoal.ConfigError, match=words):
                    mistake()
        with pytest.warns(match="saves nothing") if rank == 0 else torch.no_grad():
            toys.start(offload=Offload(optimizer="host"))

    ranks.run(start, 2)
