"""The report of `shoal plan`."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from shoal._utils.formatting import describe_bytes, describe_count, printable, table
from shoal.diagnostics.planner.candidate import AXES, Candidate, Workload
from shoal.diagnostics.planner.cluster import Cluster, read_cluster
from shoal.diagnostics.planner.machine import measure_machine
from shoal.diagnostics.planner.model import Model
from shoal.diagnostics.planner.search import Estimate, Planner
from shoal.errors import ConfigError
from shoal.hf import pretrained
from shoal.sharding.memory_check import spell_settings
from shoal.sharding.params.precision import DTYPES
from shoal.system import devices


def explain(
    name: str,
    ranks: int | None,
    cluster_file: Path | None,
    *,
    batch_size: int | None,
    length: int | None,
    precision: str | None,
    lora_rank: int | None,
    fixed: Mapping[str, Any],
    rows: int,
) -> Iterator[str]:
    """Yields the report's lines. If no layout fits, it raises after the first."""
    if cluster_file and not ranks:
        raise ConfigError("--cluster needs -n, the number of ranks over all hosts.")
    if not cluster_file and ranks and 0 < devices.count() < ranks:
        raise ConfigError(
            f"This host has {describe_count(devices.count(), 'GPU')}, and -n is {ranks}. Describe "
            "the hosts in a file, and give that as --cluster."
        )
    ranks = ranks or devices.count() or 1
    described = read_cluster(cluster_file, ranks) if cluster_file else None
    on_gpu = described.on_gpu if described else bool(devices.count())
    precision = precision or ("bf16" if on_gpu else "fp32")
    module = _build(name, lora_rank)
    length = _choose_length(module, length, 2048 if on_gpu else 256)
    workload = Workload(batch_size=batch_size or max(ranks, 8), length=length)
    optimizer = torch.optim.AdamW(p for p in module.parameters() if p.requires_grad)
    model = Model(module, optimizer, precision, workload, on_gpu)
    cluster = described or measure_machine(ranks, DTYPES[precision])
    planner = Planner(model, cluster, ranks, fixed)
    planner.check_fixed()

    lora = f" and LoRA of rank {lora_rank}" if lora_rank else ""
    yield (
        f"{printable(name)}: {model.parameters:,} parameters in {precision}, with AdamW{lora}. A "
        f"step has {describe_count(workload.batch_size, 'sample')} of {length:,} tokens."
    )
    yield _describe_cluster(cluster, ranks) + ("." if described else ", as measured now.")
    best = list(itertools.islice(_distinct(planner.rank()), rows))
    if model.why_rough:
        yield f"These figures are guessed from the model's sizes, as {model.why_rough}."
    if on_gpu and ranks > 1:
        yield "The estimates for several GPUs have not been checked against runs of Shoal."
    if not best:
        raise ConfigError(describe_shortage(planner))
    yield f"\n{_tabulate(best, planner)}\n"
    yield f"The first needs {describe_memory(best[0], cluster)}. To use it:\n"
    yield from _show_code(best[0].layout, on_gpu, precision, workload.batch_size)


def describe_memory(estimate: Estimate, cluster: Cluster) -> str:
    places = [("each GPU", estimate.memory.device, cluster.memory)] * cluster.on_gpu
    if not cluster.on_gpu or estimate.layout.offload != "none":
        places.append(("each host", estimate.memory.host, cluster.host_memory))
    texts = []
    for place, needs, available in places:
        parts = ", ".join(f"{name} {describe_bytes(size)}" for name, size in needs.items() if size)
        total = describe_bytes(sum(needs.values()))
        texts.append(f"{total} of {describe_bytes(available)} on {place} ({parts})")
    return ", and ".join(texts)


def describe_shortage(planner: Planner) -> str:
    leanest = describe_memory(planner.find_leanest(), planner.cluster)
    remedies = f"{planner.describe_hosts_needed()} {describe_savings(planner.model)}"
    return f"No layout fits. The leanest needs {leanest}. {remedies}".strip()


def describe_savings(model: Model) -> str:
    """Options that are no part of a layout, and that are not in use yet."""
    options = ["--lora-rank 16"] * (not model.has_adapters)
    options += ["--precision bf16"] * (model.itemsize > 2)
    options += ["a shorter --seq-len"] * (model.workload.length > 1)
    return f"It takes less with {' or '.join(options)}." if options else ""


def _build(name: str, lora_rank: int | None) -> Any:
    if not Path(name).is_file():
        pretrained.check_model(name, "--model")
    module = pretrained.build_meta_model(name)
    return pretrained.add_lora(module, lora_rank, False) if lora_rank else module


def _choose_length(module: Any, asked: int | None, usual: int) -> int:
    config = module.config.get_text_config()
    has_patches = hasattr(config, "image_size") and hasattr(config, "patch_size")
    if module.main_input_name == "pixel_values" and has_patches:
        if asked:
            raise ConfigError("This model's tokens are the patches of an image. Drop --seq-len.")
        sides = np.broadcast_to(np.floor_divide(config.image_size, config.patch_size), 2)
        return int(sides.prod())
    limit = getattr(config, "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 1:
        return asked or usual
    if asked and asked > limit:
        raise ConfigError(
            f"The model takes {limit:,} tokens at most. Lower --seq-len, or raise "
            "max_position_embeddings in its config."
        )
    return asked or min(usual, limit)


def _distinct(estimates: Iterator[Estimate]) -> Iterator[Estimate]:
    """Of those with the same degrees, placement and stage, only the fastest."""
    seen = set()
    for estimate in estimates:
        layout = estimate.layout
        if (key := (layout[:4], layout.is_shared, layout.stage)) not in seen:
            seen.add(key)
            yield estimate


def _describe_cluster(cluster: Cluster, ranks: int) -> str:
    hosts = describe_count(-(-ranks // cluster.devices_per_host), "host")
    return (
        f"{describe_count(ranks, 'GPU' if cluster.on_gpu else 'CPU rank')} on {hosts}, each with "
        f"{cluster.compute / 1e12:.3g} TFLOP/s and {cluster.memory_bandwidth / 1e9:,.0f} GB/s of "
        "memory bandwidth"
    )


def _tabulate(estimates: list[Estimate], planner: Planner) -> str:
    workload, rows = planner.model.workload, []
    for layout, times, memory in estimates:
        row = {"data": f"{layout.data_ranks(planner.ranks)}"}
        row |= {axis: f"{getattr(layout, f'{axis}_parallel')}" for axis in AXES}
        row["schedule"] = layout.pipeline_schedule * (layout.pipeline_parallel > 1)
        row["stage"] = "shared" if layout.is_shared else f"{layout.stage}"
        row["replicas"], row["micro-batch"] = f"{layout.replicas}", f"{layout.micro_batch_size}"
        row["recompute"], row["offload"] = "yes" * layout.activation_checkpointing, layout.offload
        row["memory"] = describe_bytes(sum(memory.main().values()))
        row["s/step"] = (
            f"{times.step:#.3g}".rstrip(".") if times.step < 999 else f"{times.step:,.0f}"
        )
        row["tokens/s"] = f"{workload.batch_size * workload.length / times.step:,.0f}"
        rows.append(row)
    always = ("data", "stage", "micro-batch")
    shown = [
        n for n in rows[0] if n in always or any(row[n] not in ("", "1", "none") for row in rows)
    ]
    return table([shown, *([row[name] for name in shown] for row in rows)], numeric_from=0)


def _show_code(layout: Candidate, on_gpu: bool, precision: str, batch_size: int) -> Iterator[str]:
    settings = {"precision": precision} | layout.settings(on_gpu)
    if layout.activation_checkpointing:
        is_renamed = hasattr(PreTrainedModel, "activation_checkpointing_enable")
        yield f"  model.train().{'activation' if is_renamed else 'gradient'}_checkpointing_enable()"
    yield f"  config = shoal.Config({spell_settings(settings)})"
    yield "  engine = shoal.Engine(model, optimizer, config)"
    sizes = f"batch_size={batch_size}, micro_batch_size={layout.micro_batch_size}"
    yield f"  for micro_batches in engine.batches(dataset, {sizes}):"
    yield "      engine.forward_backward(micro_batches, lambda batch: model(**batch).loss)"
    yield "      engine.step()"
