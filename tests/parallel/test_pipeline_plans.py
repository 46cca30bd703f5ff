"""Schedules and cuts, which are plain data."""

import itertools
import random

import pytest

from shoal import Config
from shoal.parallel.pipeline.balance import balance
from shoal.parallel.pipeline.schedules import Action, Work, make_schedule, simulate
from shoal.parallel.pipeline.stages import plan_stages
from tests.support import architectures, families, pipelines


def test_every_schedule_runs_each_action_once_in_order_without_deadlock():
    for ranks, chunks, count, defers in itertools.product(
        range(2, 7), range(1, 4), range(1, 15), (False, True)
    ):
        schedule = make_schedule(ranks, ranks * chunks, count, defers)
        simulate(schedule)
        for stage, work in itertools.product(range(ranks * chunks), list(Work)[: 2 + defers]):
            ours = [each for each in schedule[stage % ranks] if each[:2] == (work, stage)]
            assert [each.micro_batch for each in ours] == list(range(count))


@pytest.mark.parametrize(("chunks", "defers", "idle"), [(1, 0, 3), (2, 0, 1.5), (1, 1, 1)])
def test_bubbles_are_those_of_the_papers(chunks, defers, idle):
    """A stage's forward takes 1, and each half of backward as much."""
    duration = lambda action: (1 + (action.work is Work.BACKWARD and not defers)) / chunks  # noqa: E731
    assert simulate(make_schedule(4, 4 * chunks, 8, defers), duration) == 8 * 3 + 3 * idle


def test_a_deadlock_is_named():
    forward, backward = (Action(work, 0, 0) for work in (Work.FORWARD, Work.BACKWARD))
    second = [forward._replace(stage=1), backward._replace(stage=1)]
    with pytest.raises(ValueError, match="rank 0 waits for 1B0, rank 1 waits for 0F0"):
        simulate([[backward, forward], second])


def test_no_cut_has_a_faster_slowest_stage():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.choice([0, 1, 1, 2, 9]) for _ in range(generator.randint(4, 9))]
        stages = generator.randint(2, 4)

        def slowest(starts, costs=costs):
            return max(sum(costs[a:b]) for a, b in itertools.pairwise([*starts, len(costs)]))

        starts = balance(costs, stages)
        assert starts == sorted(set(starts)) and len(starts) == stages and starts[-1] < len(costs)
        others = itertools.combinations(range(1, len(costs)), stages - 1)
        assert slowest(starts) == min(slowest([0, *each]) for each in others)


def first_stage(model):
    return list(plan_stages(model, Config(pipeline_parallel=2)).blocks.values()).count(0)


def test_the_head_and_frozen_blocks_count():
    assert first_stage(families.build("llama", num_hidden_layers=8, vocab_size=8)) == 4
    assert first_stage(families.build("llama", num_hidden_layers=8, vocab_size=1100)) == 6
    model = families.build("qwen2", num_hidden_layers=8, vocab_size=8)
    model.model.requires_grad_(False).layers[5:].requires_grad_(True)
    assert first_stage(model) == 6


def test_layers_go_where_forward_uses_them_however_they_are_registered():
    def holders(model):
        found = plan_stages(model, Config(pipeline_parallel=2)).find_holders()
        return {name: found[parameter] for name, parameter in model.named_parameters()}

    found = holders(pipelines.VisionTransformer())
    assert [found[name] for name in ("patches.bias", "token", "head.bias")] == [[0], [0, 1], [1]]
    assert holders(architectures.build("falcon_h1"))["lm_head.weight"] == [1]
    found = holders(architectures.build("opt"))
    assert found["model.decoder.final_layer_norm.bias"] == [1]
    assert found["model.decoder.embed_tokens.weight"] == [0, 1]
