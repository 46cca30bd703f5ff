"""`get_accelerator()`: the same calls for a GPU and for the CPU."""

from typing import Any

import torch

from shoal.comm.backend import process_group
from shoal.compat.deepspeed._unsupported import unsupported_message
from shoal.compat.deepspeed.comm import get_local_rank
from shoal.compat.deepspeed.config.translation import has_gpu
from shoal.system import devices, platform

_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_CPU_NO_OPS = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")


class _Accelerator:
    """On a GPU, other attributes come from its module, such as `torch.cuda`."""

    def device_name(self, device_index: int | None = None) -> str:
        if not (kind := devices.accelerator()):
            return "cpu"
        return kind if device_index is None else f"{kind}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device(self) -> int:
        return torch.accelerator.current_device_index() if has_gpu() else get_local_rank()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def device_count(self) -> int:
        return devices.count() or 1

    def communication_backend_name(self) -> str:
        return process_group.NAME

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return bool(getattr(self._module(), "is_bf16_supported", lambda: True)())

    def is_fp16_supported(self) -> bool:
        return True

    def _module(self) -> Any:
        return torch.get_device_module(self.device_name())

    def __getattr__(self, name: str) -> Any:
        for module in (self._module(), torch.accelerator) if has_gpu() else ():
            if hasattr(module, name):
                return getattr(module, name)
        if name in _CPU_NO_OPS:
            return lambda *_, **__: None
        if name in _MEMORY:
            return lambda *_, **__: platform.peak_memory()
        if name in ("manual_seed", "manual_seed_all"):
            return torch.manual_seed
        raise AttributeError(unsupported_message(f"get_accelerator().{name}"))


def get_accelerator() -> _Accelerator:
    return _Accelerator()
