"""Edits to the weights: kept once where they are allowed, and otherwise found and undone."""

import builtins
import warnings

import pytest
import torch
from torch import nn

import shoal
from tests.support import ranks, small_models, toys

pytestmark = pytest.mark.usefixtures("placement")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gathered_keeps_rank_zeros_edits_once(precision):
    def edit(rank):
        model, engine = toys.start(precision=precision)
        toys.take_step(model, engine)
        block, expected = model.blocks[0], engine.state_dict()
        expected["blocks.0.up.bias"] += 1
        expected["blocks.0.up.weight"][3] = 0.5
        expected["blocks.0.down.bias"].fill_(2)
        with engine.gathered(writable=True), torch.no_grad():
            block.up.bias += 1 + rank
            block.up.weight.data[3] = 0.5 + rank
            block.down.bias.data = torch.full_like(block.down.bias, 2 + rank)
        toys.assert_same_tensors(engine.state_dict(), expected)
        assert block.down.bias.eq(2).all()
        toys.take_step(model, engine)
        assert not block.down.bias.eq(2).all()
        return model(toys.sentences(2)).item()

    assert len(set(ranks.run(edit, 3))) == 1


@pytest.mark.float64
def test_gathered_drops_edits_that_it_cannot_keep():
    def edit(rank):
        model, engine = toys.start()
        before = engine.state_dict()
        with pytest.raises(shoal.ShoalError, match="has been undone"), engine.gathered():
            if rank == 1:
                nn.init.zeros_(model.head.weight)
        with pytest.raises(KeyError), engine.gathered(writable=True):
            nn.init.zeros_(model.head.weight)
            raise KeyError
        with pytest.raises(shoal.ShoalError, match="shape or dtype"), engine.gathered(True):
            model.double()
        with engine.gathered(), pytest.raises(shoal.ShoalError, match="inside gathered"):
            engine.step()
        toys.assert_same_tensors(engine.state_dict(), before)
        return toys.take_step(model, engine)

    assert ranks.run(edit, 2) == ranks.run(lambda rank: toys.take_step(*toys.start()), 2)


EDITS = {
    "through data": lambda weight: weight.data[3, 5].add_(1),
    "through numpy": lambda weight: weight.detach().numpy().fill(0),
    "assignment": lambda weight: setattr(weight, "data", weight.data * 2),
    "cast": lambda weight: setattr(weight, "data", weight.data.double()),
}


def hide_the_page_map():
    real_open = builtins.open
    warnings.filterwarnings("ignore", "This kernel has no /proc/self/pagemap")
    builtins.open = lambda path, *rest, **options: real_open(
        "/nowhere" if path == "/proc/self/pagemap" else path, *rest, **options
    )


@pytest.mark.sweep
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("page_map", [True, False])
def test_an_edit_outside_gathered_is_reported_and_undone(edit, page_map):
    def train(rank):
        if not page_map:
            hide_the_page_map()
        model, engine = toys.start()
        for call in (engine.step, engine.state_dict, lambda: engine.gathered(True).__enter__()):
            if rank == 1:
                EDITS[edit](model.blocks[1].up.weight)
            with pytest.raises(shoal.ShoalError, match=r"'blocks\.1\.up\.weight' changed outside"):
                call()
        return [toys.take_step(model, engine) for _ in range(2)]

    def untouched(rank):
        model, engine = toys.start()
        return [toys.take_step(model, engine) for _ in range(2)]

    assert ranks.run(train, 2) == ranks.run(untouched, 2)


def test_a_write_that_changes_nothing_is_harmless():
    def rewrite(model, step):
        model.head.weight.data.clamp_(-1e9, 1e9)

    toys.Training(before_step=rewrite).assert_matches_torch()


def test_swapping_data_loses_nothing():
    def swap(rank):
        model, engine = toys.start(lambda: nn.ParameterList(torch.randn(50, 50) for _ in range(3)))
        first, second, third = engine.state_dict().values()
        with engine.gathered(writable=True):
            model[0].data, model[1].data = model[1].data, model[0].data.t()
            backup, model[2].data = model[2].data, torch.zeros(50, 50)
        assert not model[2].any()
        with engine.gathered(writable=True):
            model[2].data = backup
        toys.assert_same_tensors(engine.state_dict(), {"0": second, "1": first.t(), "2": third})

    ranks.run(swap, 2)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("where", ["closed", "open", "gathered", "writable"])
def test_merging_lora(where, placement):
    def merge(rank):
        model, engine = toys.start(lambda: small_models.with_lora(small_models.llama()))
        batch = toys.sentences(2)
        engine.backward(model(input_ids=batch, labels=batch).loss)
        engine.step()
        expected = model(input_ids=batch).logits
        if where == "closed":
            engine.close()
        inside = where in ("gathered", "writable")
        with engine.gathered(where == "writable") if inside else torch.no_grad():
            merged = model.merge_and_unload()
        torch.distributed.barrier()
        torch.testing.assert_close(merged(input_ids=batch).logits, expected)

    ranks.run(merge, 2)
