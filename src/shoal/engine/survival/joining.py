"""The engine of a rank that has been started while the job runs, until that admits it.

Its script runs as if it resumed, up to the loop that the job is in. All the while it holds no
shards, and no other rank waits for it.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shoal.checkpoint.format.values import read_all
from shoal.checkpoint.load.loader import Loaded, read_position
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.checkpoint.readers import as_folder, find_checkpoint, open_checkpoint
from shoal.comm.control.group import ControlGroup
from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.engine.engine import Engine
from shoal.engine.survival.engine import SurvivingEngine
from shoal.engine.survival.survivor import Survivor
from shoal.engine.survival.transfer import Offer
from shoal.errors import CheckpointError, ConfigError, ShoalError
from shoal.job import job
from shoal.sharding.model_scan import name_parameters, scan_model
from shoal.sharding.params.initial_weights import Init
from shoal.system import devices

T = TypeVar("T")

_TRIES = 3  # The job may remove a checkpoint while this rank reads it.


def choose_class(kind: type[Engine]) -> type[Engine]:
    if kind is not Engine:
        raise ConfigError(f"--survive needs a shoal.Engine itself, and not a {kind.__name__}.")
    return SurvivingEngine if job.state(Survivor).membership.view else JoiningEngine


class JoiningEngine(SurvivingEngine):
    _is_joining = True

    @property
    def rank(self) -> int:
        """It is never 0, so that the script writes nothing."""
        return int(os.environ["RANK"])

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    @property
    def step_count(self) -> int:
        return self._steps

    def forward_backward(self, *_: Any, **__: Any) -> list[Any]:
        return []

    def zero_grad(self) -> None:
        pass

    def barrier(self) -> None:
        pass

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """It has evaluated nothing, so a sum is unknown. A 0 could be divided by."""
        if op in ("max", "min"):
            return value.clone() if isinstance(value, Tensor) else value
        if isinstance(value, Tensor):
            return torch.full_like(value, math.nan if value.is_floating_point() else 1)
        return math.nan if isinstance(value, float) else 1

    def state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    @contextmanager
    def gathered(self, writable: bool = False) -> Iterator[None]:
        yield

    def generate(self, input_ids: Tensor, *_: Any, samples: int = 1, **__: Any) -> Any:
        return input_ids.repeat_interleave(samples, 0)

    def save(
        self, dir: Any, *, extra: Any = None, wait: bool = True, keep: int | None = None
    ) -> None:
        pass

    def close(self) -> None:
        if self in self._survivor.engines:
            self._survivor.engines.remove(self)

    def _start(self, model: nn.Module, optimizer: Any, scheduler: Any, init: Init) -> None:
        self._optimizers = optimizers = self._prepare(model, optimizer, scheduler)
        self._specs = scan_model(model, optimizers.wrappers, self._config.precision)
        self._own_parameters, self._steps = list(name_parameters(model, optimizers.wrappers)), 0
        kind = "cpu" if self._config.placement == "shared" else str(self._config.device)
        self._device = devices.select(kind, int(os.environ["LOCAL_RANK"]))
        self._mesh = Mesh(Config(), 0, 1)
        self._begin_run(optimizers, self._specs, logs=False)
        self._survivor.add(self)

    def _rebuild(self, control: ControlGroup, offers: Sequence[Offer]) -> None:
        super()._rebuild(control, offers)
        self.__class__ = SurvivingEngine  # type: ignore[assignment]

    def _repeat(self, work: Callable[[], T]) -> T:
        return work()

    def _backward(self, *_: Any) -> None:
        raise ShoalError("Under --survive, train in a loop over engine.batches().")

    _step = _backward  # type: ignore[assignment]

    def _load(self, dir: Any, request: LoadOptions, may_save_there: bool = False) -> Loaded | None:
        """Only what tells the script where it is. The rest comes from the other ranks."""
        for tries_left in reversed(range(_TRIES)):
            try:
                loaded = self._peek(dir, request)
                break
            except CheckpointError:
                if not tries_left:
                    raise
        self._note_load(dir, request, loaded)
        return loaded

    def _peek(self, dir: Any, request: LoadOptions) -> Loaded | None:
        if not (path := find_checkpoint(as_folder(dir), request.step)):
            return None
        with open_checkpoint(path, request.step) as checkpoint:
            extra = read_all(checkpoint.extra)
        if not request.weights_only:
            self._steps = checkpoint.step
            self._position.record_load()
            if checkpoint.position:
                self._position.restore(read_position(checkpoint.position))
        return Loaded(step=checkpoint.step, extra=extra, missing=[], unexpected=[], path=path)
