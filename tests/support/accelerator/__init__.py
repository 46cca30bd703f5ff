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

import copyreg
import ctypes
import gc
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import shoal
from tests.support.accelerator import extension, library
from tests.support.accelerator.module import NAME, DeviceModule

_SOURCE, _TESTS = (f"{Path(file).parent}/" for file in (shoal.__file__, extension.HERE.parent))
_SENT = "<dynamic-code>"  # The file of a function that a test has sent to a rank.
# Shoal's functions that only pass on the calls of others.
_PASSING_ON = {"forward", "__torch_dispatch__", "__torch_function__", "_call_replacing"}
_PASSING_ON |= {"_check_inputs", "_base_forward", "run", "column"}
_CPU = torch.DispatchKey.CPU
_native, _is_lenient = None, False
_logs = []


def install(devices=4, basic=False, seed=0, memory=1 << 32, lenient=False):
    """Adds the device to this process.

    A `basic` one is like MPS: it has one stream, no float64 and no collective library. A `lenient`
    one serves tests that were written for the CPU: their own code may mix devices, but not Shoal's.
    """
    global _native, _is_lenient  # noqa: PLW0603
    _is_lenient = lenient
    _native = ctypes.CDLL(extension.build())
    torch.utils.rename_privateuse1_backend(NAME)
    _native.install(devices, basic, seed, ctypes.c_size_t(memory), _synchronized, _finish, _may_mix)
    torch._register_device_module(NAME, DeviceModule(devices))
    if lenient:
        _native.allow_assigning_data()
        torch.testing.assert_close = partial(torch.testing.assert_close, check_device=False)
    if not basic:
        dist.Backend.register_backend(library.NAME, library.Group, devices=[NAME])


def add_fused_kernels():
    """So that models take the path that they take on a GPU. The CPU's kernels stand in."""
    from shoal.kernels import autograd, cross_entropy, ops

    def run(operator, *args):
        logs, _logs[:] = list(_logs), []  # A real kernel would not wait.
        inputs = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        results = operator(*inputs)
        if operator._schema.is_mutable:
            args[0].copy_(inputs[0])
        results = tree_map_only(torch.Tensor, lambda each: each.to(args[0].device), results)
        _logs[:] = logs
        return results

    for name in torch.ops.shoal:
        if (operator := getattr(torch.ops.shoal, name).default).has_kernel_for_dispatch_key(_CPU):
            ops._LIBRARY.impl(name, partial(run, operator), "PrivateUse1")
    ops.DEVICES = autograd.DEVICES = (*ops.DEVICES, NAME)
    cross_entropy.CHUNK_ROWS[NAME] = 8


def pickle_on_the_cpu():
    """From now on. A rank's results go to a process that lacks the device."""

    def reduce(tensor):
        return (tensor.detach().cpu() if tensor.device.type == NAME else tensor).__reduce_ex__(4)

    copyreg.pickle(torch.Tensor, reduce)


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


def _innermost(frame):
    """Of Shoal or of a test."""
    while frame and not frame.f_code.co_filename.startswith((_SOURCE, _TESTS, _SENT)):
        frame = frame.f_back
    return frame


def _place(frame):
    """A line of the device layer has its caller too."""
    if not (frame := _innermost(frame)):
        return "autograd"
    file = frame.f_code.co_filename.removeprefix(_SOURCE).removeprefix(_TESTS)
    caller = f" from {_place(frame.f_back)}" if file.startswith("system/") else ""
    return f"{file}:{frame.f_lineno}{caller}"


@ctypes.CFUNCTYPE(ctypes.c_bool)
def _may_mix():
    frame = _innermost(sys._getframe().f_back)
    is_shoals = frame and frame.f_code.co_filename.startswith(_SOURCE)
    return _is_lenient and (not is_shoals or frame.f_code.co_name in _PASSING_ON)


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _finish(ticket):
    was_collecting = gc.isenabled()
    gc.disable()  # The library's thread would wait for the device's lock to free a tensor.
    if fault := library.finish(ticket):
        _native.report(fault.encode())
    if was_collecting:
        gc.enable()
