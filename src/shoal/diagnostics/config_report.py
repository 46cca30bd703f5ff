"""The report of `shoal config`: a dry run of a DeepSpeed config in one process."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shoal._utils.formatting import describe_bytes
from shoal.comm.mesh import check_degrees
from shoal.compat.deepspeed.config import batch, factories, translation
from shoal.compat.deepspeed.config.keys import ACCUMULATION, MICRO, STAGE, TOTAL
from shoal.compat.deepspeed.config.settings import Settings, Status, format_value
from shoal.config import Config, Offload
from shoal.errors import ConfigError
from shoal.optim.optimizers import Optimizers
from shoal.sharding.context import check_offloadable
from shoal.sharding.layout.buckets import plan_layout
from shoal.sharding.layout.ownership import Ownership
from shoal.sharding.model_scan import scan_model
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.shared.placement import memory_needs

# Harmless values for what a Trainer would fill in.
_DUMMY_VALUES = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}


def explain(
    settings: Settings, ranks: int | None, model: str | None, device: str | None
) -> Iterator[str]:
    """Yields the report's lines. If the config cannot run, it raises after the table of keys."""
    on_gpu = device != "cpu" if device else translation.has_gpu()
    try:
        settings.check(on_gpu)
        ranks = ranks or _fewest_ranks(settings) * settings.replica_size
        config = translation.engine_config(settings, on_gpu, translation.default_timeout(), ranks)
        check_degrees(config, ranks)
        sizes = _describe_batch(settings, ranks)
        wrappers = _try_optimizer(settings, _toy_model()).wrappers
        check_offloadable(config.offload or Offload(), wrappers)
    except ConfigError:
        yield from _tabulate(settings)
        raise
    yield from _tabulate(settings)
    yield f"It can run on {ranks} {'GPU' if on_gpu else 'CPU rank'}{'s' * (ranks != 1)}."
    yield f"  batch      {sizes}"
    yield f"  clipping   {_describe(settings, 'gradient_clipping', config.clip_norm or 'none')}"
    is_auto = config.precision == "auto"
    is_pending = is_auto and any(settings.is_auto(f"{name}.enabled") for name in ("fp16", "bf16"))
    precision = "the model's own" if is_auto else config.precision
    yield f"  precision  {'filled in later' if is_pending else precision}"
    shared = "" if on_gpu else ". On one host the ranks share memory, which is as lean as stage 3"
    yield f"  stage      {_describe(settings, STAGE, config.stage)}{shared}"
    for section in ("optimizer", "scheduler"):
        yield f"  {section}  {settings[f'{section}.type'] or 'from the script'}"
    if model:
        yield from _describe_memory(settings, config, model, ranks, on_gpu)


def _tabulate(settings: Settings) -> Iterator[str]:
    entries = settings.entries.values()
    keys = max((len(entry.written) for entry in entries), default=0)
    values = min(max((len(format_value(entry.value)) for entry in entries), default=0), 14)
    for entry in entries:
        has_note = entry.note and entry.status is not Status.AUTO
        status = entry.status.value + (f": {entry.note.removeprefix('is ')}" if has_note else "")
        yield f"{entry.written:{keys}}  {format_value(entry.value):{values}}  {status}"
    yield ""


def _describe(settings: Settings, key: str, value: object) -> str:
    if settings.is_auto(key):
        return "filled in later"
    return f"{value}{'' if settings.has_value(key) else ', by default'}"


def _fewest_ranks(settings: Settings) -> int:
    if settings["elasticity.enabled"]:
        return batch.choose_elastic_batch(settings, None)[1][0]
    if all(map(settings.has_value, batch.BATCH_KEYS)):
        return max(int(settings[TOTAL] // (settings[MICRO] * settings[ACCUMULATION])), 1)
    return 1


def _describe_batch(settings: Settings, ranks: int) -> str:
    if batch.is_pending(settings):
        return "filled in later"
    if not any(map(settings.has_value, batch.BATCH_KEYS)) and not settings["elasticity.enabled"]:
        return f"from the Trainer or `shoal train`. For initialize(), give {TOTAL}"
    total, micro, steps = batch.resolve_batch(settings, ranks)
    noun = "ranks" if settings.replica_size == 1 else "replicas"
    replicas = ranks // settings.replica_size
    text = f"{total} = {micro} in a micro-batch × {steps} accumulated × {replicas} {noun}"
    if settings["elasticity.enabled"]:
        counts = batch.choose_elastic_batch(settings, ranks)[1]
        text += f". It suits {', '.join(map(str, counts))} ranks"
    return text


def _toy_model() -> nn.Module:
    return nn.Linear(2, 2, bias=False)


def _try_optimizer(settings: Settings, model: nn.Module) -> Optimizers:
    """Builds the optimizer and the scheduler, with dummy values for "auto"."""
    trial = copy.deepcopy(settings)
    for key in filter(trial.is_auto, trial.keys_in("optimizer") + trial.keys_in("scheduler")):
        trial.set(key, _DUMMY_VALUES.get(key.rpartition(".")[2], 1))
    optimizer: Any = torch.optim.AdamW(model.parameters())
    if trial.has_section("optimizer"):
        optimizer = factories.build_optimizer(trial, model, model.parameters())
    if trial.has_section("scheduler"):
        lists = [trial[key] for key in trial.keys_in("scheduler") if isinstance(trial[key], list)]
        groups = [{"params": _toy_model().weight} for _ in range(max([1, *map(len, lists)]))]
        scheduled = torch.optim.Adam(groups)
        Optimizers(scheduled, factories.build_scheduler(trial, scheduled))  # It validates the pair.
    for key in settings.keys_in("optimizer"):
        if trial.entries[key].status is Status.IGNORED:
            settings.ignore([key], trial.entries[key].note)
    return Optimizers(optimizer, None)


def _describe_memory(
    settings: Settings, config: Config, name: str, ranks: int, on_gpu: bool
) -> Iterator[str]:
    from shoal.hf.pretrained import build_meta_model

    model = build_meta_model(name)
    specs = scan_model(model, _try_optimizer(settings, model).wrappers, config.precision)
    offload = config.offload or Offload()
    if on_gpu:
        layout, device = (
            plan_layout(specs, ranks, padding=ranks),
            torch.device("meta"),
        )  # Any GPU.
        owners = (Ownership(layout, rank, ranks, config.replicas) for rank in (0, ranks - 1))
        plans = (StagePlan(each, config.stage, False, device, offload) for each in owners)
        needs = max((plan.memory_needs() for plan in plans), key=lambda n: sum(n[0].values()))
        by_memory = dict(zip(("GPU", "host"), needs, strict=True))
    else:
        total = memory_needs(specs) | ({"optimizer state": 0} if offload.optimizer else {})
        sharing = ranks // config.replicas
        by_memory = {"host": {purpose: size // sharing for purpose, size in total.items()}}
    if config.tensor_parallel > 1:
        yield "These figures are for the model unsplit. Tensor parallelism changes them."
    count = sum(spec.size for spec in specs)
    if offload.optimizer == "disk":
        by_memory["disk"] = {"optimizer state": memory_needs(specs)["optimizer state"] // ranks}
    assumed = "" if settings.has_section("optimizer") else " and AdamW"
    yield f"With the {count:,} parameters of {name}{assumed}, each rank needs, before activations:"
    for memory, sizes in by_memory.items():
        parts = ", ".join(f"{what} {describe_bytes(size)}" for what, size in sizes.items() if size)
        if parts:
            yield f"  {memory:9}  {describe_bytes(sum(sizes.values()))} ({parts})"
