"""A process in which CPU tensors go to the Triton backend, under Triton's interpreter.

It is a process of its own because Triton chooses between interpreter and compiler on import.
"""

import inspect
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

from shoal.kernels import ops
from tests.kernels import cases


def start(watches_memory=True):
    context = multiprocessing.get_context("spawn")
    process = ProcessPoolExecutor(1, context, _set_up, [watches_memory])
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        process.submit(int)  # Starts it.
    return process


def run_case(name, dtype, layout):
    cases.run(name, "cpu", dtype, layout)


def _set_up(watches_memory):
    from triton.runtime import interpreter

    ops.BACKENDS["CPU"] = ops.BACKENDS["CUDA"]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, for infinities in masked lanes.
    _follow_the_gpu(interpreter)
    if watches_memory:
        _watch_memory(interpreter)
    _patch_the_language_once(interpreter)
    torch.library.impl("aten::addmm.dtype_out", "CPU", _addmm_with_wider_result)


def _addmm_with_wider_result(c, a, b, out_dtype, *, beta=1, alpha=1, out):
    """Torch has this only for GPUs."""
    assert c.dtype == out.dtype == out_dtype == torch.float32 != a.dtype
    return torch.addmm(c, a.float(), b.float(), beta=beta, alpha=alpha, out=out)


def _wrap(owner, name):
    """Replaces a method by a function that gets the original as its first argument."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return replace


def _follow_the_gpu(interpreter):
    """The interpreter truncates to bf16, multiplies bf16 as integers, and ignores annotations."""
    tl, handle = interpreter.tl, interpreter.TensorHandle

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    @_wrap(interpreter.InterpreterBuilder, "cast_impl")
    def _(cast, builder, x, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(builder, widened(x), dtype)
        rounded = torch.from_numpy(np.array(widened(x).data)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    @_wrap(interpreter.InterpreterBuilder, "create_dot")
    def _(dot, builder, a, b, *rest):
        return dot(builder, widened(a), widened(b), *rest)

    @_wrap(interpreter.GridExecutor, "__call__")
    def _(launch, executor, *args, **constants):
        def typed(value, dtype):
            if not isinstance(dtype, tl.dtype):
                return value
            return tl.tensor(
                handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype
            )

        types = inspect.get_annotations(executor.fn, eval_str=True).values()
        return launch(executor, *map(typed, args, types), **constants)


def _watch_memory(interpreter):
    """A kernel may touch only the elements of its arguments, and write each only once."""
    tensors, written = [], []

    def accessed(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        inside = not addresses.size or any(_holds(each, addresses) for each in tensors)
        assert inside, "an access is out of bounds"
        return addresses

    @_wrap(interpreter.InterpreterBuilder, "create_masked_load")
    def _(load, builder, pointers, mask, *rest, **options):
        accessed(pointers, mask)
        return load(builder, pointers, mask, *rest, **options)

    @_wrap(interpreter.InterpreterBuilder, "create_masked_store")
    def _(store, builder, pointers, values, mask, *rest):
        written.append(accessed(pointers, mask))
        return store(builder, pointers, values, mask, *rest)

    @_wrap(interpreter.GridExecutor, "__call__")
    def _(launch, executor, *args, **constants):
        tensors[:] = [each for each in args if isinstance(each, torch.Tensor) and each.numel()]
        written[:] = [np.empty(0, np.int64)]
        launch(executor, *args, **constants)
        addresses = np.sort(np.concatenate(written))
        assert np.diff(addresses).all(), "an element was written twice"


def _holds(tensor, addresses):
    if addresses[0] < tensor.data_ptr():
        return False
    rest = addresses - tensor.data_ptr()
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if stride and size > 1:
            index, rest = np.divmod(rest, stride * tensor.itemsize)
            if index.min() < 0 or index.max() >= size:
                return False
    return not rest.any()


def _patch_the_language_once(interpreter):
    """The interpreter patches it for each call of a device function, which is slow."""
    tl = interpreter.tl
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang(ops.backend("CPU").primitives.capped.fn)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    # Triton 3.6 converts an array of one element to int, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: self.handle.data.item()
