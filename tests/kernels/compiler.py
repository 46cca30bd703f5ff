"""A process in which the Triton backend compiles each kernel that it would launch, for some GPU.

The launches are real ones on CPU tensors, so the compiler gets the types, constants and alignments
that it would get on a GPU. Nothing runs, so results are garbage.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

from shoal.kernels import ops


@dataclass
class Binary:
    name: str
    cubin: bytes
    ptx: str
    shared: int


class AbsentGpu:
    """What Triton asks of a driver in order to compile. It has a cache for each device."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def start(cache):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (str(cache),))


def _set_up(cache):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = cache
    ops.BACKENDS["CPU"] = ops.BACKENDS["CUDA"]


def compile_launches(capability, work):
    """The binaries of the kernels that `work()` launches."""
    binaries = {}

    def record(function, compiled):
        ptx, cubin = compiled.asm["ptx"], compiled.asm["cubin"]
        binary = Binary(function.__name__, cubin, ptx, compiled.metadata.shared)
        binaries[compiled.hash] = binary

    _intercept(capability, record, work)
    return list(binaries.values())


def variants(work):
    """The keys under which Triton would cache the kernels that `work()` launches."""
    import triton

    keys = set()

    def skip_compiler(*, key, fn, **_):
        keys.add((fn.name, str(key)))
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = skip_compiler
        _intercept(87, lambda *_: None, work)  # Nothing is ever cached for this one.
    return keys


def _intercept(capability, record, work):
    import triton

    run = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **constants):
        record(function, run(function, *args, grid=grid, warmup=True, **constants))

    triton.runtime.driver.set_active(AbsentGpu(capability))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        work()
