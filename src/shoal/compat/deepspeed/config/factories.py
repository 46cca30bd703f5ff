"""Builds the optimizer and the scheduler that a config names."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from shoal.compat.deepspeed.config import parsers
from shoal.compat.deepspeed.config.batch import unfilled_error
from shoal.compat.deepspeed.config.settings import SEE_DOCS, Settings, suggest
from shoal.errors import ConfigError
from shoal.optim import algorithms, one_bit, schedules

SCHEDULES = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")

_BUILT_IN = ("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon", "OneBitAdam", "OneBitLamb")
_UNSUPPORTED = {"zerooneadam", "muadam", "muadamw", "musgd"}
_KERNEL_OPTIONS = "fp32_optimizer_states set_grad_none ns_method cuda_aware comm_backend_name"


def build_optimizer(settings: Settings, model: nn.Module, params: Iterable[Any]) -> Optimizer:
    """`params` are the model's parameters, or parameter groups."""
    name, given = _read_section(settings, "optimizer")
    if "max_grad_norm" in given:
        raise settings.error(
            "optimizer.params.max_grad_norm", "is not an argument. Use gradient_clipping instead."
        )

    def pop_flag(option: str, default: bool) -> bool:
        value = given.pop(option, default)
        return bool(settings.parse(f"optimizer.params.{option}", parsers.boolean, value))

    ignored = [key for key in _KERNEL_OPTIONS.split() if given.pop(key, None) is not None]
    reason = "it chooses among DeepSpeed's kernels"
    settings.ignore([f"optimizer.params.{key}" for key in ignored], reason)
    cls, fixed = _find_optimizer(settings, name), dict[str, Any]()
    if cls in (algorithms.Adam, algorithms.MuonWithAdam):
        decoupled = pop_flag("adam_w_mode", True) or name.lower() == "adamw"
        fixed["decoupled_weight_decay"] = decoupled
        if pop_flag("torch_adam", False) and cls is algorithms.Adam:
            cls, fixed = torch.optim.AdamW if decoupled else torch.optim.Adam, {}
    if is_one_bit := issubclass(cls, one_bit.OneBit):
        unused = [key for key in ("bias_correction", "eps_inside_sqrt") if given.pop(key, None)]
        settings.ignore([f"optimizer.params.{k}" for k in unused], "DeepSpeed's does not use it")
    if (is_one_bit or cls in (algorithms.Adam, algorithms.Lamb)) and pop_flag("amsgrad", False):
        raise settings.error("optimizer.params.amsgrad", 'works only in Adam with "torch_adam".')
    if cls is algorithms.Lion:
        given = {"lr": 1e-3, "betas": (0.9, 0.999)} | given
    if cls is algorithms.MuonWithAdam:
        given = ({"adam_lr": given["lr"]} if "lr" in given else {}) | given
        given |= {"lr": given.pop("muon_lr")} if "muon_lr" in given else {}
        params = _named_groups(model, list(params))
    optimizer: Optimizer = _construct(settings, "optimizer", cls, params, given, **fixed)
    return optimizer


def build_scheduler(settings: Settings, optimizer: Optimizer) -> Any:
    name, given = _read_section(settings, "scheduler")
    known = _subclasses(lr_scheduler, lr_scheduler.LRScheduler)
    known |= {each: getattr(schedules, each) for each in SCHEDULES}
    if name not in known:
        raise _unknown(settings, "scheduler", name, known, SCHEDULES)
    if name not in (*SCHEDULES, "ReduceLROnPlateau"):
        _trial_step(settings, known[name], optimizer, given)
    return _construct(settings, "scheduler", known[name], optimizer, given)


def _trial_step(settings: Settings, cls: Any, optimizer: Optimizer, given: dict[str, Any]) -> None:
    """Torch's schedulers do not look at most of their arguments until their first step."""
    groups = [group | {"params": [], "lr": float(group["lr"])} for group in optimizer.param_groups]
    with warnings.catch_warnings(action="ignore"):
        trial = _construct(settings, "scheduler", cls, Optimizer(groups, optimizer.defaults), given)
        with _as_params_error(settings, "scheduler"):
            trial.step()


def _find_optimizer(settings: Settings, name: str) -> Any:
    in_torch = _subclasses(torch.optim, Optimizer)
    known = {key.lower(): cls for key, cls in in_torch.items()}
    # "deepspeed_adam" is an old name.
    known |= dict.fromkeys(("adam", "adamw", "deepspeed_adam"), algorithms.Adam)
    known |= {"lamb": algorithms.Lamb, "lion": algorithms.Lion, "muon": algorithms.MuonWithAdam}
    known |= {"onebitadam": one_bit.OneBitAdam, "onebitlamb": one_bit.OneBitLamb}
    if name.lower() in _UNSUPPORTED:
        raise settings.error("optimizer.type", f"is {name}, which Shoal lacks. {SEE_DOCS}")
    if name.lower() not in known:
        raise _unknown(settings, "optimizer", name, [*_BUILT_IN, *in_torch], _BUILT_IN)
    return known[name.lower()]


def _unknown(
    settings: Settings, section: str, name: str, known: Iterable[str], ours: Iterable[str]
) -> ConfigError:
    return settings.error(
        f"{section}.type",
        f'must be {", ".join(ours)} or one of torch\'s, not "{name}".{suggest(name, known)}',
    )


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    members = vars(module).items()
    return {
        name: cls
        for name, cls in members
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base and name[0] != "_"
    }


def _read_section(settings: Settings, section: str) -> tuple[str, dict[str, Any]]:
    if left := next(filter(settings.is_auto, settings.keys_in(section)), None):
        raise unfilled_error(settings, left)
    if not (name := settings[f"{section}.type"]):
        raise settings.error(section, 'needs a "type".')
    settings.built.add(section)
    arguments = settings.keys_in(f"{section}.params")
    return name, {key.rpartition(".")[2]: settings[key] for key in arguments}


def _construct(
    settings: Settings, section: str, cls: Any, first: Any, given: dict[str, Any], **fixed: Any
) -> Any:
    name = settings[f"{section}.type"]
    _, *rest = inspect.signature(cls).parameters.values()
    takes = {each.name: each for each in rest if each.name not in fixed}
    for argument, value in given.items():
        key = f"{section}.params.{argument}"
        if argument not in takes:
            raise settings.error(
                key,
                f"is unknown to {name}.{suggest(argument, takes)} It takes {', '.join(takes)}.",
            )
        is_flag = isinstance(takes[argument].default, bool)
        given[argument] = settings.parse(key, parsers.boolean, value) if is_flag else _coerce(value)
    for argument in takes.keys() - given.keys():
        if takes[argument].default is inspect.Parameter.empty:
            raise settings.error(f"{section}.params.{argument}", f"must be given for {name}.")
    if isinstance(given.get("betas"), list):
        given["betas"] = tuple(float(b) if isinstance(b, int) else b for b in given["betas"])
    with _as_params_error(settings, section):
        return cls(first, **given, **fixed)


@contextmanager
def _as_params_error(settings: Settings, section: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        name = settings[f"{section}.type"]
        raise settings.error(f"{section}.params", f"do not suit {name}: {error}") from None


def _coerce(value: Any) -> Any:
    """Configs may quote numbers, and write integers as 1e3."""
    if isinstance(value, list):
        return list(map(_coerce, value))
    with suppress(ValueError):
        number = parsers.number(value)
        return int(number) if number.is_integer() else number
    return value


def _named_groups(model: nn.Module, entries: list[Any]) -> list[dict[str, Any]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = entries if entries and isinstance(entries[0], dict) else [{"params": entries}]
    return [
        group
        if "use_muon" in group
        else group | {"params": [(names.get(id(p), ""), p) for p in group["params"]]}
        for group in groups
    ]
