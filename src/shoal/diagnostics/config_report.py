"""Says what a DeepSpeed config will do, by trying as much of it as needs no ranks."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shoal._utils.formatting import describe_bytes
from shoal.comm.mesh import check_degrees
from shoal.compat.deepspeed.config import batch, factories, translation
from shoal.compat.deepspeed.config.keys import ACCUMULATION, MICRO, STAGE, TOTAL
from shoal.compat.deepspeed.config.settings import Settings, Verdict, show
from shoal.config import Config, Offload
from shoal.errors import ConfigError
from shoal.optim.optimizers import Optimizers
from shoal.sharding.context import check_offloadable
from shoal.sharding.layout.buckets import plan_layout
from shoal.sharding.model_scan import scan_model
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.shared.placement import memory_needs

# Harmless values for what a Trainer would fill in.
_STAND_INS = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}


def explain(
    settings: Settings, ranks: int | None, model: str | None, device: str | None
) -> Iterator[str]:
    """Its lines. It raises after the table of keys if the config cannot run."""
    on_gpu = device == "cuda" if device else translation.has_gpu()
    try:
        settings.check(on_gpu)
        ranks = ranks or _fewest_ranks(settings) * settings.replica_size
        check_degrees(translation.engine_config(settings, on_gpu, 1), ranks)
        sizes = _describe_batch(settings, ranks)
        config = translation.engine_config(settings, on_gpu, translation.default_timeout())
        rules = _try_optimizer(settings, _toy_model()).rules
        check_offloadable(config.offload or Offload(), rules)
    except ConfigError:
        yield from _tabulate(settings)
        raise
    yield from _tabulate(settings)
    yield f"It can run on {ranks} {'GPU' if on_gpu else 'CPU rank'}{'s' * (ranks != 1)}."
    yield f"  batch      {sizes}"
    yield f"  clipping   {_describe(settings, 'gradient_clipping', config.clip_norm or 'none')}"
    is_open = any(settings.is_auto(f"{name}.enabled") for name in ("fp16", "bf16"))
    precision = config.precision if config.precision != "auto" else "the model's own"
    is_open &= config.precision == "auto"
    yield f"  precision  {'filled in later' if is_open else precision}"
    shared = "" if on_gpu else ". On one host the ranks share memory, which is as lean as stage 3"
    yield f"  stage      {_describe(settings, STAGE, config.stage)}{shared}"
    for section in ("optimizer", "scheduler"):
        yield f"  {section}  {settings[f'{section}.type'] or 'from the script'}"
    if model:
        yield from _describe_memory(settings, config, model, ranks, on_gpu)


def _tabulate(settings: Settings) -> Iterator[str]:
    rows = [(entry.written, show(entry.value), entry) for entry in settings.entries.values()]
    keys = max((len(key) for key, _, _ in rows), default=0)
    values = min(max((len(value) for _, value, _ in rows), default=0), 14)
    for key, value, entry in rows:
        note = (
            f": {entry.note.removeprefix('is ')}"
            if entry.note and entry.verdict is not Verdict.AUTO
            else ""
        )
        yield f"{key:{keys}}  {value:{values}}  {entry.verdict.value}{note}"
    yield ""


def _describe(settings: Settings, key: str, value: object) -> str:
    if settings.is_auto(key):
        return "filled in later"
    return f"{value}{'' if settings.gives(key) else ', by default'}"


def _fewest_ranks(settings: Settings) -> int:
    if settings["elasticity.enabled"]:
        return batch.choose_elastic_batch(settings, None)[1][0]
    if all(map(settings.gives, batch.TRIAD)):
        return max(int(settings[TOTAL] // (settings[MICRO] * settings[ACCUMULATION])), 1)
    return 1


def _describe_batch(settings: Settings, ranks: int) -> str:
    if batch.is_open(settings):
        return "filled in later"
    if not any(map(settings.gives, batch.TRIAD)) and not settings["elasticity.enabled"]:
        return f"from the Trainer or `shoal train`. For initialize(), give {TOTAL}"
    total, micro, steps = batch.resolve_batch(settings, ranks)
    replicas = (
        f"{ranks // settings.replica_size} {'ranks' if settings.replica_size == 1 else 'replicas'}"
    )
    text = f"{total} = {micro} in a micro-batch × {steps} accumulated × {replicas}"
    if settings["elasticity.enabled"]:
        counts = batch.choose_elastic_batch(settings, ranks)[1]
        text += f". It suits {', '.join(map(str, counts))} ranks"
    return text


def _toy_model() -> nn.Module:
    return nn.Linear(2, 2, bias=False)


def _try_optimizer(settings: Settings, model: nn.Module) -> Optimizers:
    """Builds it and the scheduler, with stand-ins for what is "auto"."""
    trial = copy.deepcopy(settings)
    for key in filter(trial.is_auto, trial.within("optimizer") + trial.within("scheduler")):
        trial.set(key, _STAND_INS.get(key.rpartition(".")[2], 1))
    optimizer: Any = torch.optim.AdamW(model.parameters())
    if factories.has(trial, "optimizer"):
        optimizer = factories.build_optimizer(trial, model, model.parameters())
    if factories.has(trial, "scheduler"):
        lists = [trial[key] for key in trial.within("scheduler") if isinstance(trial[key], list)]
        groups = [{"params": _toy_model().weight} for _ in range(max([1, *map(len, lists)]))]
        Optimizers(
            scheduled := torch.optim.Adam(groups), factories.build_scheduler(trial, scheduled)
        )
    for key in settings.within("optimizer"):
        if trial.entries[key].verdict is Verdict.IDLE:
            settings.set_aside([key], trial.entries[key].note)
    return Optimizers(optimizer, None)


def _describe_memory(
    settings: Settings, config: Config, name: str, ranks: int, on_gpu: bool
) -> Iterator[str]:
    from shoal.hf.pretrained import outline_of

    model = outline_of(name)
    specs = scan_model(model, _try_optimizer(settings, model).rules, config.precision)
    offload = config.offload or Offload()
    if on_gpu:
        layout, device = plan_layout(specs, ranks, padded=True), torch.device("cuda")
        plans = (
            Plan(layout, rank, ranks, config.stage, False, device, offload)
            for rank in (0, ranks - 1)
        )
        needs = max((plan.memory_needs() for plan in plans), key=lambda n: sum(n[0].values()))
        places = dict(zip(("GPU", "host"), needs, strict=True))
    else:
        whole = memory_needs(specs) | ({"optimizer state": 0} if offload.optimizer else {})
        places = {"host": {purpose: size // ranks for purpose, size in whole.items()}}
    if config.tensor_parallel > 1:
        yield "These figures are for the model unsplit. Tensor parallelism changes them."
    count = sum(spec.size for spec in specs)
    if offload.optimizer == "disk":
        places["disk"] = {"optimizer state": memory_needs(specs)["optimizer state"] // ranks}
    assumed = "" if factories.has(settings, "optimizer") else " and AdamW"
    yield f"With the {count:,} parameters of {name}{assumed}, each rank needs, before activations:"
    for place, sizes in places.items():
        parts = ", ".join(f"{what} {describe_bytes(size)}" for what, size in sizes.items() if size)
        if parts:
            yield f"  {place:9}  {describe_bytes(sum(sizes.values()))} ({parts})"
