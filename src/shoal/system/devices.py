"""The device layer: all that differs between the CPU and the accelerators that torch supports.

Those are CUDA and ROCm (both "cuda"), XPU, MPS and any PrivateUse1 device. Other code asks only
whether a device is the CPU, unless it uses something that is CUDA's own, such as Triton.
`transfers.py` builds the copies that overlap with computation on this.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.errors import ConfigError
from shoal.job import job

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
# Torch may name one of these as a device's default backend, but they would copy through the host.
_ON_THE_HOST = ("gloo", "fake", "shoal")


class _HasStreams(dict[torch.device, bool]):
    """By device."""


class _Selections(set[int]):
    """The id of the process, once it has selected an accelerator. A forked child has another."""


class _WidestFloats(dict[torch.device, torch.dtype]):
    """By device."""


# Finding a device


def accelerator() -> str | None:
    """The type of this host's accelerators, such as "cuda", or None if torch sees none."""
    built = torch.accelerator.current_accelerator()
    return built.type if built and count() else None


def count() -> int:
    """Unlike `is_available`, it leaves CUDA's driver alone, so the process may still fork."""
    return torch.accelerator.device_count()


def is_plugin(kind: str | None) -> bool:
    """Whether it is a PrivateUse1 device, which torch knows less of."""
    return kind not in (None, "cpu", "cuda", "xpu", "mps")


def is_in_use() -> bool:
    """Whether this process has begun to use an accelerator. A forked data worker has not."""
    if not (built := torch.accelerator.current_accelerator()):
        return False
    module = torch.get_device_module(built.type)
    if hasattr(module, "is_initialized"):
        return bool(module.is_initialized())
    return os.getpid() in job.state(_Selections)


def current() -> torch.device:
    """The accelerator that this thread uses, or the CPU if the host has none."""
    kind = accelerator()
    return (
        torch.device(kind, torch.accelerator.current_device_index())
        if kind
        else torch.device("cpu")
    )


def select(name: str, local_rank: int) -> torch.device:
    """Makes the device that `Config.device` names the current one, and returns it."""
    kind, _, number = ((accelerator() or "cpu") if name == "auto" else name).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    visible = count() if kind == accelerator() else 0
    index = local_rank % max(visible, 1)
    if visible and is_in_use():  # The user may have chosen one.
        index = torch.accelerator.current_device_index() or index
    index = int(number or index)
    if index >= visible:
        raise ConfigError(_describe_missing(name, kind, visible))
    torch.accelerator.set_device_index(index)
    job.state(_Selections).add(os.getpid())
    return torch.device(kind, index)


def _describe_missing(name: str, kind: str, visible: int) -> str:
    seen = f"{visible} {kind} device{'s' * (visible != 1)}"
    checks = ", ".join(filter(None, ["the driver", _VISIBLE.get(kind)]))
    other = accelerator() if not visible else None
    return (
        f"device is {name!r}, and torch {torch.__version__} sees {seen} on {socket.gethostname()}. "
        f"Check {checks} and torch's build, or use device={other or 'cpu'!r}."
    )


# What it has


def identity(device: torch.device) -> str:
    """It is equal in processes that are known to share an accelerator, and empty for the CPU."""
    if device.type == "cpu":
        return ""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = describe and getattr(describe(device), "uuid", None)
    return str(uuid or (socket.gethostname(), os.getpid()))


def free_memory(device: torch.device) -> int | None:
    """An accelerator's, in bytes, with what torch has cached. None if its backend cannot tell."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    for module, name in (
        (torch.accelerator, "get_memory_info"),
        (torch.get_device_module(device), "mem_get_info"),
    ):
        with suppress(AttributeError, RuntimeError):
            cached = module.memory_reserved(device) - module.memory_allocated(device)
            return int(getattr(module, name)(device)[0] + cached)
    return None


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 where there is none, as on MPS and on some of Intel's GPUs."""
    known = job.state(_WidestFloats)
    if device not in known:
        known[device] = torch.float64 if _has_float64(device) else torch.float32
    return known[device]


def _has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def collective_library(kind: str | None) -> str | None:
    """The name of its `torch.distributed` backend, such as "nccl". MPS and the CPU have none."""
    name = dist.Backend.default_device_backend_map.get(kind or "cpu")
    return name if name and name not in _ON_THE_HOST and dist.is_backend_available(name) else None


# Streams and pinned memory


def has_streams(device: torch.device) -> bool:
    """A device with only one, such as MPS, gets pageable memory and blocking copies."""
    if device.type in ("cpu", "meta", "mps"):
        return False
    known = job.state(_HasStreams)
    if device not in known:
        try:
            known[device] = torch.Stream(device) != torch.Stream(device)
        except RuntimeError:  # Other backends need not be able to make one.
            if device.type in ("cuda", "xpu"):
                raise
            known[device] = False
    return known[device]


def new_stream(device: torch.device) -> torch.Stream | None:
    return torch.Stream(device) if has_streams(device) else None


def current_stream(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device) if has_streams(device) else None


@contextmanager
def on_stream(stream: torch.Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    with torch.accelerator.device_index(stream.device_index):
        previous = torch.accelerator.current_stream()
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


def synchronize(device: torch.device) -> None:
    """Waits for the work on the device's current stream."""
    if stream := current_stream(device):
        stream.synchronize()
    else:
        synchronize_all_streams(device)


def synchronize_all_streams(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialized host memory, for copies to and from `device`."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=has_streams(device))


# Random numbers


@dataclass(frozen=True)
class _AcceleratorGenerator:
    """Only the functions that torch requires of every device's module can reach it."""

    device: torch.device

    def get_state(self) -> Tensor:
        state: Tensor = torch.get_device_module(self.device).get_rng_state(self.device)
        return state

    def set_state(self, state: Tensor) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self.device).manual_seed(seed).get_state())


Generator = torch.Generator | _AcceleratorGenerator


def generators() -> list[Generator]:
    """The CPU's, and that of the current accelerator if this process uses it."""
    return [torch.default_generator, *([_AcceleratorGenerator(current())] if is_in_use() else [])]


@contextmanager
def preserving_generators() -> Iterator[None]:
    """Restores their states after the block."""
    states = [(generator, generator.get_state()) for generator in generators()]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
