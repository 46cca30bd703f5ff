"""A simulated accelerator, `torch.device("sim")`, of which Shoal knows nothing.

It is a PrivateUse1 backend that runs torch's CPU kernels in memory of its own, under CUDA's rules:

- An operator refuses tensors of different devices, and backward runs on the device's thread.
- Copies and collectives run as late as the events allow, or by a seeded chance ahead of other
  streams. A kernel runs as early as they allow.
- The host sees the result of a `non_blocking` copy only after it has synchronized with it.
- Freed memory is reused at once by the stream that allocated it, but for `record_stream`.
- Whatever the order was by chance, work that no event orders raises "a race": two streams on the
  same memory, memory freed while another stream may use it, or a pinned source that was changed.

A process cannot unload a device, so only ranks have it. A test that takes the `simulated` fixture
gets it in every rank that `ranks.run` starts, and `Config(device="auto")` then chooses it:

    def test_a_step_waits_once(simulated):
        def train(rank):
            model, engine = toys.start(stage=3)
            batch = toys.sentences(2).to(engine.device)
            with accelerator.synchronizations() as waits:
                engine.backward(model(batch))
                engine.step()
            assert len(waits) <= 1, waits  # Each is like "copy to host at engine/step.py:80".

        ranks.run(train, 2)

The fixture is a dict of the arguments of `install`, which the test may change.
"""

import ctypes
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

import shoal
from tests.support.accelerator import extension, library
from tests.support.accelerator.module import NAME, DeviceModule

_SOURCE, _TESTS = (f"{Path(file).parent}/" for file in (shoal.__file__, extension.HERE.parent))
_native = None
_logs = []


def install(devices=4, basic=False, seed=0, memory=1 << 32):
    """Adds the device to this process.

    A `basic` one is like MPS: it has one stream, no float64 and no collective library.
    """
    global _native  # noqa: PLW0603
    _native = ctypes.CDLL(extension.build())
    torch.utils.rename_privateuse1_backend(NAME)
    _native.install(devices, basic, seed, ctypes.c_size_t(memory), _synchronized, _finish)
    torch._register_device_module(NAME, DeviceModule(devices))
    if not basic:
        dist.Backend.register_backend(library.NAME, library.Group, devices=[NAME])


def check():
    """Raises a race that no later work has shown."""
    _native.fault.restype = ctypes.c_char_p
    assert not (fault := _native.fault()), f"Simulated accelerator: {fault.decode()}"


@contextmanager
def synchronizations():
    """A list that gets an entry each time the host waits for the device, in any thread."""
    _logs.append(log := [])
    try:
        yield log
    finally:
        _logs.pop()


def peak_pinned_bytes():
    _native.peak_pinned_bytes.restype = ctypes.c_int64
    return _native.peak_pinned_bytes()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _synchronized(kind):
    for log in _logs:
        log.append(f"{kind.decode()} at {_place(sys._getframe().f_back)}")


def _place(frame):
    """The innermost line of Shoal or of a test. A line of the device layer has its caller too."""
    while frame and not frame.f_code.co_filename.startswith((_SOURCE, _TESTS)):
        frame = frame.f_back
    if not frame:
        return "autograd"
    file = frame.f_code.co_filename.removeprefix(_SOURCE).removeprefix(_TESTS)
    caller = f" from {_place(frame.f_back)}" if file.startswith("system/") else ""
    return f"{file}:{frame.f_lineno}{caller}"


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _finish(ticket):
    if fault := library.finish(ticket):
        _native.report(fault.encode())
