"""`torch.sim`, the device's counterpart of `torch.cuda`."""

import os
from types import ModuleType, SimpleNamespace

import torch

NAME = "sim"


class DeviceModule(ModuleType):
    Stream, Event = torch.Stream, torch.Event

    def __init__(self, count):
        super().__init__(f"torch.{NAME}")
        self._count, self._pid = count, os.getpid()
        self.current_device = torch.accelerator.current_device_index
        self.set_device = torch.accelerator.set_device_index
        self.current_stream = torch.accelerator.current_stream
        self.synchronize = torch.accelerator.synchronize

    def device(self, device):
        return torch.accelerator.device_index(self._index(device))

    def stream(self, stream):
        return stream

    def device_count(self):
        return self._count

    def is_available(self):
        return self._count > 0

    def is_initialized(self):
        return self.is_available() and not self._is_in_bad_fork()

    def _lazy_init(self):
        """Without it, older versions of torch take the device for unused, and never wait for it."""

    def _is_in_bad_fork(self):
        return os.getpid() != self._pid

    def get_device_properties(self, device):
        return SimpleNamespace(name="simulated", uuid=f"{NAME}-{self._index(device)}")

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for index in range(self._count):
            self._generator(index).manual_seed(seed)

    def get_rng_state(self, device=NAME):
        return self._generator(device).get_state()

    def set_rng_state(self, state, device=NAME):
        self._generator(device).set_state(state)

    def _generator(self, device):
        return torch.ops.sim.generator(self._index(device))

    def _index(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index
