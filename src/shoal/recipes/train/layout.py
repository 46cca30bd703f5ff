"""Asks the planner about a run: for what the user has left open, and for its time and memory.

The micro-batch size and the degrees of parallelism decide the bits. So they stay as they are unless
the run would not fit, or would fit only at half the speed. No choice depends on a timing.
"""

import json
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch.distributed as dist

from shoal._utils.formatting import describe_bytes
from shoal._utils.polling import wait_for
from shoal.comm.mesh import check_degrees
from shoal.config import Offload
from shoal.diagnostics.planner.candidate import AXES, Candidate, Workload
from shoal.diagnostics.planner.machine import describe_machine, measure_machine
from shoal.diagnostics.planner.model import Model
from shoal.diagnostics.planner.report import describe_memory, describe_savings, describe_shortage
from shoal.diagnostics.planner.search import Planner
from shoal.errors import ConfigError
from shoal.launch.rendezvous import JOIN_TIMEOUT, Rendezvous
from shoal.recipes.train import models
from shoal.recipes.train.data import Data
from shoal.recipes.train.progress import say
from shoal.recipes.train.recipe import DECIDE_THE_BITS, LAYOUT, Recipe
from shoal.sharding.memory_check import OFFLOADS
from shoal.sharding.params.precision import DTYPES

_MUCH_SLOWER, _FASTER = 2, 0.95
# Shares of the memory. A run that fits is changed for speed only if it then has much room left.
_ROOM_FOR_SPEED, _ROOM_WITHOUT_DRY_RUN = 0.7, 0.5
_ROOM_AFTER_FAILURE = 0.8  # Of what the layout that ran out of memory was thought to take.
_KEY = "shoal/layout"


class RunPlanner:
    def __init__(
        self,
        recipe: Recipe,
        data: Data | None,
        meta_models: Sequence[Any],
        needs: Mapping[str, int],
        ranks: int,
        rendezvous: Rendezvous,
    ) -> None:
        """`needs` is the bytes of the models' state, and `ranks` are those of one host."""
        self._recipe, self._meta_model, self._needs = recipe, meta_models[0], needs
        self._ranks, self._rendezvous = ranks * rendezvous.hosts, rendezvous
        self._cluster = describe_machine(ranks)
        frozen = needs.get("teacher", 0) + needs.get("reference", 0)
        workload = _describe_samples(recipe, data) if data else Workload(batch_size=1, length=1)
        self._workload = replace(workload, frozen_bytes=frozen, chunk=recipe.sequence_chunk)
        self._has_data = data is not None

    @cached_property
    def _model(self) -> Model:
        return self._describe_model(is_rough=not self._has_data)

    def choose(self, is_resuming: bool) -> dict[str, Any]:
        """The options to change. It says so if there are any."""
        recipe, usual = self._recipe, self._find_layout(self._recipe)
        rough, config = self._describe_model(is_rough=True), models.make_config(recipe)
        check_degrees(config, self._ranks)
        rough.check(config)
        has_stages = (self._cluster.on_gpu and self._ranks > 1) or self._rendezvous.hosts > 1
        has_choice = has_stages or recipe.pipeline_parallel > 1
        if not has_choice and Planner(
            rough, self._cluster, self._ranks, {}, _ROOM_WITHOUT_DRY_RUN
        ).fits(usual):
            return {}
        same_bits = set(recipe.open_options) - set(DECIDE_THE_BITS)
        planner = self._make_planner(usual, same_bits)
        expected = planner.estimate(usual)
        if planner.fits(usual):
            best = next(replace(planner, room=_ROOM_FOR_SPEED).rank(), expected)
            if best.times.step > _FASTER * expected.times.step:
                return {}
            why = f"should be {expected.times.step / best.times.step:.2f} times as fast"
        else:
            others = self._make_planner(usual, same_bits if is_resuming else recipe.open_options)
            found = [each for each in (next(p.rank(), None) for p in (planner, others)) if each]
            is_slow = found and found[0].times.step > _MUCH_SLOWER * found[-1].times.step
            best = found[-1 if is_slow else 0] if found else others.find_leanest()
            if not found:
                typed = self._name_nearest(usual, self._make_planner(usual, LAYOUT))
                advice = typed or describe_shortage(others)
                warnings.warn(f"The run may run out of memory. {advice}", stacklevel=1)
            before, after = (
                describe_bytes(sum(e.memory.main().values())) for e in (expected, best)
            )
            why = f"needs {after} of memory in place of {before}"
        if changes := _find_changes(usual, best.layout):
            say(f"The planner adds {spell_options(changes)}, which {why}.")
        return changes

    def describe_shortage(self) -> str:
        usual = self._find_layout(self._recipe)
        planner = self._make_planner(usual, LAYOUT)
        advice = self._name_nearest(usual, planner) or planner.describe_hosts_needed()
        return f"{advice} {describe_savings(self._model)}".strip()

    def explain_failure(self, recipe: Recipe) -> str:
        """For a run that has run out of memory. The estimate was too low, so it aims well below."""
        layout = self._find_layout(recipe)
        planner = self._make_planner(layout, LAYOUT)
        share = planner.estimate(layout).memory.share_of(self._cluster)
        planner = replace(planner, room=min(_ROOM_AFTER_FAILURE * share, planner.room))
        otherwise = f"No layout needs much less. Try more hosts. {describe_savings(self._model)}"
        return self._name_nearest(layout, planner) or otherwise.strip()

    def estimate(self, recipe: Recipe, steps: int, held_out: int) -> tuple[float, str]:
        """The run's seconds at this machine's measured speed, and its memory in words."""
        cluster = measure_machine(self._cluster.devices_per_host, DTYPES[recipe.precision])
        layout = self._find_layout(recipe)
        estimate = Planner(self._model, cluster, self._ranks).estimate(layout)
        times, passes = estimate.times, layout.count_passes(recipe.batch_size, self._ranks)
        evaluations = 1 + -(-steps // recipe.count_steps_between_evaluations(steps))
        evaluated = evaluations * layout.count_passes(held_out, self._ranks)
        frozen = self._workload.frozen_bytes / self._needs["weights"] or recipe.needs_frozen_model
        # For each token, decoding reads the weights.
        decoding = recipe.max_new_tokens * self._needs["weights"] / cluster.memory_bandwidth
        extra = (steps * passes + evaluated) * (frozen * times.forward + decoding)
        seconds = steps * times.step + evaluated * times.forward + extra
        return seconds, describe_memory(estimate, cluster)

    def _describe_model(self, is_rough: bool) -> Model:
        model, recipe = self._meta_model, self._recipe
        settings = recipe.precision, self._workload, self._cluster.on_gpu
        return Model(
            model,
            models.make_optimizer(model, recipe),
            *settings,
            is_rough=is_rough,
            quantize=recipe.quantize,
            optimizer_state=recipe.optimizer_state,
        )

    def _find_layout(self, recipe: Recipe) -> Candidate:
        config, hosts = models.make_config(recipe), self._rendezvous.hosts
        is_shared = not self._cluster.on_gpu and config.replicas % hosts == 0
        is_shared &= not config.needs_collectives
        own = {name: getattr(recipe, name) for name in LAYOUT}
        own |= {"stage": 3 if is_shared else config.stage, "offload": _name_offload(config.offload)}
        if not self._cluster.on_gpu and "disk" not in own["offload"]:
            own["offload"] = "none"  # It is in host memory already.
        return Candidate(is_shared=is_shared, **own)

    def _make_planner(self, layout: Candidate, open_options: Collection[str]) -> Planner:
        recipe, fixed = self._recipe, set(LAYOUT) - set(open_options)
        fixed |= set(LAYOUT) - {"activation_checkpointing"} if recipe.config is not None else set()
        fixed |= {"activation_checkpointing"} if recipe.sequence_chunk else set()
        # Generation is slow in a split model, and a restart with fewer hosts may not divide.
        is_whole = recipe.objective != "sft" or recipe.quantize or recipe.sequence_chunk
        job = self._rendezvous
        if is_whole or job.survives or (job.restarts and job.hosts > 1):
            fixed |= {*(f"{axis}_parallel" for axis in AXES), "pipeline_schedule", "replicas"}
        config = models.make_config(recipe)
        if config.kernels == "torch":  # Zero-bubble then puts nothing off.
            fixed.add("pipeline_schedule")
        values = {name: getattr(layout, name) for name in fixed}
        values["is_shared"] = not config.needs_collectives
        return Planner(self._model, self._cluster, self._ranks, values)

    def _name_nearest(self, layout: Candidate, planner: Planner) -> str:
        nearest = planner.find_nearest(layout)
        if not nearest or not (changes := _find_changes(layout, nearest.layout)):
            return ""
        # Once the user has typed these, the planner adds nothing, so its own must be among them.
        changes = _find_changes(self._find_layout(self._recipe), nearest.layout) | changes
        return (
            f"The nearest layout that fits has {spell_options(changes)}, and needs "
            f"{describe_memory(nearest, self._cluster)}."
        )


def agree_on_changes(
    choose: Callable[[], dict[str, Any]], ranks: int, rendezvous: Rendezvous
) -> dict[str, Any]:
    """Hosts may differ in their free memory, so all take what the first one chooses.

    The planner takes each host for the first one, so it chooses nothing if their ranks differ.
    """
    if rendezvous.hosts == 1:
        return choose()
    if rendezvous.survives:  # A host that joins later would have no first one to ask.
        return {}

    def read(*keys: str) -> list[bytes]:
        if not wait_for(
            lambda: client.check(list(keys)), JOIN_TIMEOUT, "Waiting for the other hosts."
        ):
            raise ConfigError(
                f"Not all {rendezvous.hosts} hosts were ready within {JOIN_TIMEOUT} s. Run the "
                "same command on each, and see what they printed."
            )
        return list(map(client.get, keys))

    try:
        client = (_store := rendezvous.connect()).client  # The store owns the tunnel.
        client.set(f"{_KEY}/{client.add(f'{_KEY}/hosts', 1)}", str(ranks))
        if rendezvous.is_first:
            counts = set(read(*(f"{_KEY}/{n + 1}" for n in range(rendezvous.hosts))))
            is_alone = not rendezvous.task or rendezvous.task.is_alone_on_host
            client.set(_KEY, json.dumps(choose() if is_alone and len(counts) == 1 else {}))
        return dict(json.loads(*read(_KEY)))
    except dist.DistError as error:
        raise ConfigError(
            "The first host ended before the ranks started. See what it printed. "
            f"({str(error).splitlines()[0]})"
        ) from None


def _describe_samples(recipe: Recipe, data: Data) -> Workload:
    training, _ = data.splits
    tokens = targets = squares = 0.0  # The means of a sample.
    for samples, count in zip(data.sources, training.counts, strict=True):
        share, statistics = count / len(training) / len(samples), samples.statistics
        tokens, targets = tokens + share * statistics.tokens, targets + share * statistics.targets
        squares += share * sum(length**2 * n for length, n in statistics.lengths.items())
    context, longest = squares / tokens, max(max(s.statistics.lengths) for s in data.sources)
    if recipe.generates:
        tokens /= 1 + (recipe.objective == "distill" and not recipe.teacher)
        targets, context = (
            recipe.group_size * recipe.max_new_tokens,
            context + recipe.max_new_tokens,
        )
        tokens, longest = recipe.group_size * tokens + targets, 0
    return Workload(
        batch_size=recipe.batch_size,
        length=max(round(tokens), 1),
        longest=max(longest, round(tokens), 1),
        context=context,
        labelled=targets / tokens,
        reads_logits=recipe.objective != "sft",
    )


def _name_offload(offload: Offload | None) -> str:
    """The nearest of `OFFLOADS` that offloads no more."""
    if offload and offload.optimizer == "disk":
        return "all-disk" if offload.weights == "disk" else "disk"
    own = vars(offload or Offload())
    names = (
        n
        for n, each in OFFLOADS.items()
        if all(not v or own[k] == v for k, v in vars(each).items())
    )
    return list(names)[-1]


def _find_changes(before: Candidate, after: Candidate) -> dict[str, Any]:
    names = (name for name in LAYOUT if not (name == "stage" and after.is_shared))
    return {n: getattr(after, n) for n in names if getattr(after, n) != getattr(before, n)}


def spell_options(changes: Mapping[str, Any]) -> str:
    flags = ((name.replace("_", "-"), value) for name, value in changes.items())
    return " ".join(
        f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"
        for name, value in flags
    )
