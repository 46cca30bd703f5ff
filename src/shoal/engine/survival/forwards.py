"""Runs a forward pass again if it has failed, as one that gathers weights or splits layers may.

The script is waiting for its result, so the ranks reconfigure in the middle of the call.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from shoal._utils.patching import patched
from shoal._utils.torch_internals import COMPILED_CALL, call_with_hooks, in_backward, tree_map_only
from shoal.engine.survival import transfer
from shoal.engine.survival.loops import Loops
from shoal.engine.survival.reconfiguration import Obstacle
from shoal.engine.survival.survivor import Survivor
from shoal.errors import CheckpointError
from shoal.job import job
from shoal.sharding.partitioned.forward_hooks import find_outer_modules
from shoal.system import devices

if TYPE_CHECKING:
    from shoal.engine.survival.engine import SurvivingEngine


class Forwards:
    def __init__(self) -> None:
        self._survivor, self._loops = job.state(Survivor), job.state(Loops)
        self._survivor.after_reconfiguring = self._run_together
        self._request: Any = None  # The failed call of a split model, which needs its replica.
        self._results: list[Any] = []

    def watch(self, engine: "SurvivingEngine") -> ExitStack:
        """Until the result is closed."""
        stack, model = ExitStack(), engine._model.module
        names = {module: name for name, module in model.named_modules()}
        for module in find_outer_modules(model):
            run = vars(module).get(COMPILED_CALL) or partial(call_with_hooks, module)
            call = partial(self._call, engine, names[module], run)
            stack.enter_context(patched(module, **{COMPILED_CALL: call}))
        return stack

    def _call(
        self,
        engine: "SurvivingEngine",
        name: str,
        run: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        survivor = self._survivor
        if survivor.is_in_call or in_backward():
            return run(*args, **kwargs)
        self._loops.forwards += 1
        while True:
            with survivor.noting_failure() as failures:
                result = run(*args, **kwargs)
                if engine.device.type != "cpu" and not self._loops.is_looping:
                    devices.synchronize(engine.device)  # An aborted collective leaves garbage.
                    engine._channel.control.check()
                return result
            survivor.obstacle = survivor.obstacle or self._prepare(engine, name, args, kwargs)
            survivor.reconfigure(failures[0])
            if self._results:
                return self._results.pop()

    def _prepare(self, engine: "SurvivingEngine", name: str, *arguments: Any) -> Obstacle | None:
        loops, kind = self._loops, engine.device.type
        try:
            packed = transfer.pack(arguments)
        except CheckpointError:  # It may have changed such an argument, as it does a cache.
            return Obstacle(
                "a forward pass has failed that cannot be made again",
                not loops.has_stepped or not loops.is_looping,
            )
        if not engine._parallel:
            return None
        if not (loops.is_looping or loops.is_void) or loops.most_forwards != 1:
            return Obstacle(
                "a split model has failed outside a plain loop over micro-batches",
                not loops.has_stepped or not loops.is_looping,
            )
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        modes = transfer.pack([torch.is_grad_enabled(), dtype])
        self._request = [self._survivor.engines.index(engine), name, packed, modes]
        return None

    def _run_together(self) -> None:
        """The other ranks of a replica may be anywhere else in their micro-batch."""
        engines = self._survivor.engines
        if not any(engine._parallel for engine in engines):
            return
        requests = engines[0]._calls.all_gather("a forward pass", self._request)
        for rank, request in enumerate(requests):
            if request and rank in (engine := engines[request[0]])._mesh.replica.ranks:
                (args, kwargs), (has_grad, dtype) = map(transfer.unpack, request[2:])
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda t: t.to(engine.device), (args, kwargs)
                )
                autocast = torch.autocast(engine.device.type, dtype, enabled=bool(dtype))
                with torch.set_grad_enabled(has_grad), autocast:
                    result = engine._model.module.get_submodule(request[1])(*args, **kwargs)
                if rank == engine.rank:
                    self._results, self._request = [result], None
        engines[0]._calls.all_gather("a forward pass", None)
        for engine in engines:
            engine._undo_commit()
