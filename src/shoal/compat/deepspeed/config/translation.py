"""Translates checked settings into the engine's `Config`, loss-scale rules and autocast dtype."""

import os
from dataclasses import replace
from typing import Literal

import torch

from shoal.compat.deepspeed.config import keys
from shoal.compat.deepspeed.config.keys import OFFLOAD_OPTIMIZER, OFFLOAD_WEIGHTS, STAGE
from shoal.compat.deepspeed.config.settings import Settings
from shoal.config import Config, Offload
from shoal.errors import ConfigError
from shoal.optim.loss_scale import LossScaleConfig
from shoal.system import devices

_OFFLOAD_TARGETS: dict[str, Literal["host", "disk"]] = {"cpu": "host", "nvme": "disk"}


def has_gpu() -> bool:
    return devices.count() > 0


def default_timeout() -> float:
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", "10").strip()
    if not minutes.isdecimal() or not int(minutes):
        raise ConfigError(f"DEEPSPEED_TIMEOUT must be a whole number of minutes, not {minutes!r}.")
    return 60.0 * int(minutes)


def engine_config(settings: Settings, on_gpu: bool, timeout: float, ranks: int = 1) -> Config:
    target = _OFFLOAD_TARGETS.get(settings[f"{OFFLOAD_OPTIMIZER}.device"])
    activations, states, weights = (
        on_gpu and settings[keys.COMPILE] and settings[f"compile.offload_{name}"]
        for name in ("activation", "opt_states", "parameters")
    )
    weights |= settings[f"{OFFLOAD_WEIGHTS}.device"] != "none"
    weights &= on_gpu and settings[STAGE] == 3
    if target != "disk":  # Trained weights must be where they are updated.
        target = "host" if on_gpu and (target or weights or states) else None
    folder = settings[f"{OFFLOAD_OPTIMIZER}.nvme_path"] if target == "disk" else None
    offload = Offload(optimizer=target, folder=folder, weights=weights, activations=activations)
    slices = (settings[keys.TENSOR] or 1) * settings.pipeline_parallel * settings.expert_parallel
    config = Config(
        stage=settings[STAGE],
        precision=settings.precision,
        clip_norm=settings["gradient_clipping"] or None,
        timeout=timeout,
        replicas=count_replicas(settings, ranks // slices),
        reduce_dtype="bf16" if settings[keys.REDUCE_DTYPE] == "bf16" else "fp32",
        tensor_parallel=settings[keys.TENSOR] or 1,
        sequence_parallel=settings[keys.SEQUENCE] or 1,
        pipeline_parallel=settings.pipeline_parallel,
        expert_parallel=settings.expert_parallel,
        offload=offload if target or activations else None,
        compile=settings[keys.COMPILE],
    )
    return config if on_gpu else replace(config, device="cpu")


def count_replicas(settings: Settings, ranks: int) -> int:
    """The copies of the weights among `ranks` that have the same slice of the model."""
    key = keys.MICS if settings[keys.MICS] > 0 else keys.HPZ
    size: int = settings[key]
    if settings[STAGE] != 3 or size >= ranks or (key == keys.HPZ and size <= 1):
        return 1
    if ranks % size:
        raise settings.error(
            key, f"is {size}, which does not divide the {ranks} ranks. Choose one that does."
        )
    return ranks // size


def scale_config(settings: Settings) -> LossScaleConfig:
    if fixed := settings["fp16.loss_scale"]:
        return LossScaleConfig(initial=fixed, minimum=fixed, maximum=fixed)
    first = 2.0 ** settings["fp16.initial_scale_power"]
    return LossScaleConfig(
        initial=first,
        minimum=min(settings["fp16.min_loss_scale"] or 2.0**-24, first),
        maximum=2.0**64,
        window=settings["fp16.loss_scale_window"],
        delay=1,
        hysteresis=max(settings["fp16.hysteresis"], 1),
        consecutive=settings["fp16.consecutive_hysteresis"],
    )


def autocast_dtype(settings: Settings, on_gpu: bool) -> torch.dtype | None:
    if not settings["torch_autocast.enabled"]:
        return None
    name = settings["torch_autocast.dtype"] or ("fp16" if on_gpu else "bf16")
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(name)
