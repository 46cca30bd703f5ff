"""Makes the optimizer and the scheduler that a config names."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from shoal.compat.deepspeed.config import kinds
from shoal.compat.deepspeed.config.batch import unfilled
from shoal.compat.deepspeed.config.settings import GUIDE, Settings, suggest
from shoal.errors import ConfigError
from shoal.optim import algorithms, schedules

SCHEDULES = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")

_BUILT_IN = ("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon")
_LACKING = {"onebitadam", "zerooneadam", "onebitlamb", "muadam", "muadamw", "musgd"}
_OF_KERNELS = ("fp32_optimizer_states", "set_grad_none", "ns_method")


def build_optimizer(settings: Settings, model: nn.Module, params: Iterable[Any]) -> Optimizer:
    """`params` are the model's, or groups of them."""
    name, given = _read(settings, "optimizer")
    if "max_grad_norm" in given:
        raise settings.error(
            "optimizer.params.max_grad_norm", "is no argument. Use gradient_clipping instead."
        )

    def take(option: str, default: bool) -> bool:
        value = given.pop(option, default)
        return bool(settings.clean(f"optimizer.params.{option}", kinds.flag, value))

    idle = [f"optimizer.params.{key}" for key in _OF_KERNELS if given.pop(key, None) is not None]
    settings.set_aside(idle, "it chooses among DeepSpeed's kernels")
    kind, fixed = _find_optimizer(settings, name), dict[str, Any]()
    if kind in (algorithms.Adam, algorithms.MuonWithAdam):
        decoupled = take("adam_w_mode", True) or name.lower() == "adamw"
        fixed["decoupled_weight_decay"] = decoupled
        if take("torch_adam", False) and kind is algorithms.Adam:
            kind, fixed = torch.optim.AdamW if decoupled else torch.optim.Adam, {}
    if kind in (algorithms.Adam, algorithms.Lamb) and take("amsgrad", False):
        raise settings.error("optimizer.params.amsgrad", 'works only in Adam with "torch_adam".')
    if kind is algorithms.Lion:
        given = {"lr": 1e-3, "betas": (0.9, 0.999)} | given
    if kind is algorithms.MuonWithAdam:
        given = ({"adam_lr": given["lr"]} if "lr" in given else {}) | given
        given |= {"lr": given.pop("muon_lr")} if "muon_lr" in given else {}
        params = _name_for_muon(model, list(params))
    optimizer: Optimizer = _make(settings, "optimizer", kind, params, given, fixed)
    return optimizer


def build_scheduler(settings: Settings, optimizer: Optimizer) -> Any:
    name, given = _read(settings, "scheduler")
    known = _subclasses(lr_scheduler, lr_scheduler.LRScheduler)
    known |= {each: getattr(schedules, each) for each in SCHEDULES}
    if name not in known:
        raise _unknown(settings, "scheduler", name, known, SCHEDULES)
    if name not in (*SCHEDULES, "ReduceLROnPlateau"):
        _try_a_step(settings, known[name], optimizer, given)
    return _make(settings, "scheduler", known[name], optimizer, given, {})


def has(settings: Settings, section: str) -> bool:
    return bool(settings.within(section))


def _try_a_step(settings: Settings, kind: Any, optimizer: Optimizer, given: dict[str, Any]) -> None:
    """Torch's schedulers do not look at most of their arguments until their first step."""
    groups = [group | {"params": [], "lr": float(group["lr"])} for group in optimizer.param_groups]
    with warnings.catch_warnings(action="ignore"):
        trial = _make(settings, "scheduler", kind, Optimizer(groups, optimizer.defaults), given, {})
        with _blaming_params(settings, "scheduler"):
            trial.step()


def _find_optimizer(settings: Settings, name: str) -> Any:
    ours = {"adam": algorithms.Adam, "adamw": algorithms.Adam, "lamb": algorithms.Lamb}
    known = {key.lower(): kind for key, kind in _subclasses(torch.optim, Optimizer).items()}
    ours["deepspeed_adam"] = algorithms.Adam  # An old name.
    known |= ours | {"lion": algorithms.Lion, "muon": algorithms.MuonWithAdam}
    if name.lower() in _LACKING:
        raise settings.error("optimizer.type", f"is {name}, which Shoal lacks. {GUIDE}")
    if name.lower() not in known:
        names = [*_BUILT_IN, *_subclasses(torch.optim, Optimizer)]
        raise _unknown(settings, "optimizer", name, names, _BUILT_IN)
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
        name: kind
        for name, kind in members
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base and name[0] != "_"
    }


def _read(settings: Settings, section: str) -> tuple[str, dict[str, Any]]:
    if left := next(filter(settings.is_auto, settings.within(section)), None):
        raise unfilled(settings, left)
    if not (name := settings[f"{section}.type"]):
        raise settings.error(section, 'needs a "type".')
    settings.built.add(section)
    arguments = settings.within(f"{section}.params")
    return name, {key.rpartition(".")[2]: settings[key] for key in arguments}


def _make(
    settings: Settings,
    section: str,
    kind: Callable[..., Any],
    first: Any,
    given: dict[str, Any],
    fixed: dict[str, Any],
) -> Any:
    name = settings[f"{section}.type"]
    _, *rest = inspect.signature(kind).parameters.values()
    takes = {each.name: each for each in rest if each.name not in fixed}
    for argument, value in given.items():
        key = f"{section}.params.{argument}"
        if argument not in takes:
            raise settings.error(
                key,
                f"is no argument of {name}.{suggest(argument, takes)} It takes {', '.join(takes)}.",
            )
        is_flag = isinstance(takes[argument].default, bool)
        given[argument] = settings.clean(key, kinds.flag, value) if is_flag else _as_meant(value)
    for argument in takes.keys() - given.keys():
        if takes[argument].default is inspect.Parameter.empty:
            raise settings.error(f"{section}.params.{argument}", f"must be given for {name}.")
    if isinstance(given.get("betas"), list):
        given["betas"] = tuple(float(b) if isinstance(b, int) else b for b in given["betas"])
    with _blaming_params(settings, section):
        return kind(first, **given, **fixed)


@contextmanager
def _blaming_params(settings: Settings, section: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        name = settings[f"{section}.type"]
        raise settings.error(f"{section}.params", f"do not suit {name}: {error}") from None


def _as_meant(value: Any) -> Any:
    """Numbers come in quotes, and counts come as 1e3."""
    if isinstance(value, list):
        return list(map(_as_meant, value))
    with suppress(ValueError):
        number = kinds.number(value)
        return int(number) if number.is_integer() else number
    return value


def _name_for_muon(model: nn.Module, entries: list[Any]) -> list[dict[str, Any]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = entries if entries and isinstance(entries[0], dict) else [{"params": entries}]
    return [
        group
        if "use_muon" in group
        else group | {"params": [(names.get(id(p), ""), p) for p in group["params"]]}
        for group in groups
    ]
