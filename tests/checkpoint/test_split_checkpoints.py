"""Checkpoints and initial weights, across tensor, sequence and expert parallel degrees."""

from functools import partial

import pytest
import torch
import transformers

import shoal
from tests.support import families, ranks, toys
from tests.support.commands import in_process
from tests.support.families import assert_close, degrees

OPTIMIZERS = {
    "Adam": lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1),
}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    ("family", "optimizer", "route"),
    [
        ("gpt2", "Adam", [(4, degrees(2)), (3, degrees(3)), (2, degrees(1, 2))]),
        ("phi3", "Adagrad", [(1, degrees()), (4, degrees(2)), (3, degrees(3))]),
        ("qwen2_moe", "Adam", [(4, degrees(2, 1, 2)), (3, degrees(expert=3)), (2, degrees(2))]),
    ],
)
def test_a_run_moves_between_degrees_and_exports_the_original(
    tmp_path, placement, family, optimizer, route
):
    def segment(rank, step, settings, folder):
        model, engine = families.start(family, OPTIMIZERS[optimizer], **settings)
        engine._loader.warn_of_changes = lambda: None
        engine.load(folder)
        weights = families.take_steps(model, engine, until=step)[1]
        engine.save(folder, wait=step != 1), engine.close()
        return weights

    expected = ranks.run(partial(segment, step=3, settings={}, folder=tmp_path / "unbroken"), 1)[0]
    for step, (size, settings) in enumerate(route, 1):
        weights = ranks.run(
            partial(segment, step=step, settings=settings, folder=tmp_path / "run"), size
        )[0]
    assert_close(weights, expected)
    assert in_process("checkpoint", "export", tmp_path / "run", tmp_path / "out")[0] == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    toys.assert_same_tensors(dict(exported.state_dict()), weights)


@pytest.mark.medium
@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_each_rank_reads_its_slice_from_files(tmp_path, family, placement):
    (whole := families.build(family)).save_pretrained(tmp_path)

    def work(rank):
        with torch.device("meta"):
            model = families.build(family)
        return dict(
            shoal.Engine(model, config=shoal.Config(**degrees(2)), init=tmp_path).state_dict()
        )

    toys.assert_same_tensors(ranks.run(work, 4)[3], dict(whole.state_dict()))
