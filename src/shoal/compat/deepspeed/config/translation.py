"""Translates checked settings into the engine's `Config`, loss-scale rules and autocast dtype."""

import os
from dataclasses import replace
from typing import Any, Literal

import torch

from shoal.compat.deepspeed.config import keys
from shoal.compat.deepspeed.config.keys import OFFLOAD_OPTIMIZER, OFFLOAD_WEIGHTS, STAGE
from shoal.compat.deepspeed.config.settings import Settings
from shoal.config import Config, LoCo, Offload, ZenFlow
from shoal.errors import ConfigError
from shoal.optim.loss_scale import LossScaleConfig
from shoal.system import devices

_OFFLOAD_TARGETS: dict[str, Literal["host", "disk"]] = {"cpu": "host", "nvme": "disk"}
_QUANTIZED: dict[int, Literal["nf4", "int8"]] = {4: "nf4", 8: "int8"}


def has_gpu() -> bool:
    return devices.count() > 0


def default_timeout() -> float:
    minutes = os.environ.get("DEEPSPEED_TIMEOUT", "10").strip()
    if not minutes.isdecimal() or not int(minutes):
        raise ConfigError(f"DEEPSPEED_TIMEOUT must be a whole number of minutes, not {minutes!r}.")
    return 60.0 * int(minutes)


def engine_config(settings: Settings, on_gpu: bool, timeout: float, ranks: int = 1) -> Config:
    settings.check(on_gpu)
    is_on = settings.is_applied
    frozen = (
        settings[keys.QUANTIZED_BITS]
        if is_on(keys.QUANTIZED_BITS)
        else 8 * is_on(keys.QUANTIZED_FROZEN)
    )
    reduce_dtype: Any = "bf16" if settings[keys.REDUCE_DTYPE] == "bf16" else "fp32"
    has_loco = is_on(keys.QUANTIZED_GRADIENTS) and settings.has_section(keys.LOCO)
    loco = {"beta": f"{keys.LOCO}.err_beta", "reset_interval": f"{keys.LOCO}.reset_T"}
    slices = (settings[keys.TENSOR] or 1) * settings.pipeline_parallel * settings.expert_parallel
    config = Config(
        stage=settings[STAGE],
        precision=settings.precision,
        clip_norm=settings["gradient_clipping"] or None,
        timeout=timeout,
        replicas=count_replicas(settings, ranks // slices),
        reduce_dtype="int4" if is_on(keys.QUANTIZED_GRADIENTS) else reduce_dtype,
        gather_dtype="int8" if is_on(keys.QUANTIZED_GATHERS) else "auto",
        loco=LoCo(**{name: settings[key] for name, key in loco.items()}) if has_loco else None,
        quantize=_QUANTIZED.get(frozen),
        optimizer_state="bf16" if is_on(keys.BF16_STATE) else "fp32",
        tensor_parallel=settings[keys.TENSOR] or 1,
        sequence_parallel=settings[keys.SEQUENCE] or 1,
        pipeline_parallel=settings.pipeline_parallel,
        expert_parallel=settings.expert_parallel,
        offload=_find_offload(settings, on_gpu),
        compile=settings[keys.COMPILE],
    )
    return config if on_gpu else replace(config, device="cpu")


def _find_offload(settings: Settings, on_gpu: bool) -> Offload | None:
    target = _OFFLOAD_TARGETS.get(settings[f"{OFFLOAD_OPTIMIZER}.device"])
    activations, states, weights = (
        on_gpu and settings[keys.COMPILE] and settings[f"compile.offload_{name}"]
        for name in ("activation", "opt_states", "parameters")
    )
    weights |= on_gpu and settings[f"{OFFLOAD_WEIGHTS}.device"] != "none"
    weights = "disk" if settings[f"{OFFLOAD_WEIGHTS}.device"] == "nvme" else weights
    weights = settings[STAGE] == 3 and weights
    if target != "disk":  # Trained weights must be where they are updated.
        target = "host" if weights or (on_gpu and (target or states)) else None
    section = OFFLOAD_OPTIMIZER if target == "disk" else OFFLOAD_WEIGHTS
    offload = Offload(
        optimizer=target,
        folder=settings[f"{section}.nvme_path"] if "disk" in (target, weights) else None,
        weights=weights,
        activations=activations,
        overlap=settings.is_applied(keys.OVERLAP),
        zenflow=_find_zenflow(settings),
    )
    return offload if target or activations else None


def _find_zenflow(settings: Settings) -> ZenFlow | None:
    names = {"warmup_steps": "full_warm_up_rounds"}
    keys_of = {name: f"{keys.ZENFLOW}.{names.get(name, name)}" for name in vars(ZenFlow())}
    given = {name: settings[key] for name, key in keys_of.items() if settings.is_applied(key)}
    return ZenFlow(**given) if given else None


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
