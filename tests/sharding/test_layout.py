"""Layouts, on seeded random models."""

import random
from operator import methodcaller

import pytest
import torch
from torch import nn

from shoal._native import NORM_BLOCK
from shoal.optim.optimizers import Optimizers
from shoal.optim.wrapper import Needs
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import plan_layout
from shoal.sharding.model_scan import scan_model
from tests.support import small_models


@pytest.mark.parametrize("seed", range(40))
def test_shards_cover_each_trained_element_once(seed):
    choose = random.Random(seed)
    sizes, dtypes = (
        [0, 1, 5, NORM_BLOCK - 1, NORM_BLOCK, NORM_BLOCK + 1, 9000],
        [torch.float32, torch.bfloat16],
    )

    def parameter():
        data = torch.empty(choose.choice(sizes), dtype=choose.choice(dtypes))
        return nn.Parameter(data, requires_grad=choose.random() < 0.8)

    model = nn.ModuleList(nn.ParameterList(parameter() for _ in range(6)) for _ in range(3))
    parameters = list(model.parameters())
    optimizers = [torch.optim.Adam(parameters[::3]), torch.optim.RMSprop(parameters[1::3])]
    specs, ranks = (
        scan_model(model, Optimizers(optimizers, None).wrappers, "auto"),
        choose.randint(1, 7),
    )
    layout = plan_layout(specs, ranks)

    for index, spec in enumerate(specs):
        by_rank = (layout.updatable_spans(methodcaller("shard", rank)) for rank in range(ranks))
        spans = [theirs[index] for theirs in by_rank if index in theirs]
        covered = [element for span in spans for element in span]
        assert covered == list(range(spec.size))  # Any may be added to an optimizer later.
        assert all(span.start % NORM_BLOCK == 0 for span in spans)
        assert spec.needs is Needs.ELEMENTS or len(spans) <= 1
    for bucket in layout.buckets:
        ends = [slot.offset + slot.spec.size for slot in bucket.slots]
        starts = [slot.offset for slot in bucket.slots[1:]]
        assert all(end <= start for end, start in zip(ends, [*starts, bucket.size], strict=True))


@pytest.mark.parametrize("make", [small_models.llama, small_models.mixtral])
def test_units_are_the_repeated_blocks(make):
    specs = scan_model(make(), [], "auto")
    units = [unit.name for unit in plan_layout(specs, 2).units]
    assert units == [ROOT_UNIT, "model.layers.0", "model.layers.1"]
