"""Gives batch norms the running statistics of one process that ran every micro-batch in order.

An update is affine: new = a * old + b. Each micro-batch starts from the statistics of the last
step, so its `b` is bit-identical on any rank, and the step applies all updates in order.
"""

import enum
import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import BatchNorm, foreach_copy_
from shoal.comm.control import values
from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Mesh
from shoal.job import job
from shoal.sharding.grads.order import current_micro_batch
from shoal.system import devices, transfers
from shoal.system.transfers import Download

STATISTICS = "running_mean", "running_var", "num_batches_tracked"


class _Forward(enum.Enum):
    """The forward passes in training mode that have run since `refresh`."""

    NONE = enum.auto()
    OUTSIDE_TRAINING = enum.auto()  # Only such as those of `update_bn`, which count as edits.
    TRAINING = enum.auto()


class _Owners(weakref.WeakKeyDictionary[nn.Module, weakref.ref["BatchNormSync"]]):
    """The hooks are plain functions, so that a copy of the model does not include the engine."""


class BatchNormSync:
    def __init__(self, model: nn.Module, channel: Channel, mesh: Mesh) -> None:
        """The ranks of a replica have the same samples, so only each stage's first one reports."""
        self._channel, self._reports = channel, mesh.replica_stage.rank == 0
        self.modules: list[Any] = [module for module in model.modules() if _is_local(module)]
        self.hooks = [module.register_forward_pre_hook(_before_forward) for module in self.modules]
        job.state(_Owners).update(dict.fromkeys(self.modules, weakref.ref(self)))
        self.refresh()

    def refresh(self) -> None:
        """Takes the current statistics as the starting point."""
        self._records: list[tuple[float, Tensor, Tensor]] = []  # Micro-step, before, after.
        self._download: Download | None = None  # Of `_start` and all records, if it is current.
        self._forward = _Forward.NONE
        if self.modules:
            self._start = self._read()

    def stop(self) -> None:
        self.modules = []
        for hook in self.hooks:
            hook.remove()

    def end_micro_step(self, micro_step: float) -> None:
        if self.modules:
            after, count = self._read(), len(self.modules)
            # A norm that counted no batch has changed only if the script has edited it.
            is_idle = after[:count] <= self._start[:count]
            is_idle = torch.cat([is_idle, self._by_statistic(is_idle)])
            self._start = after.where(is_idle, self._start)
            self._records.append((micro_step, self._start, after))
            self._write(self._start)
            self._download = None

    def end_forward(self, number: int) -> None:
        if self._forward is _Forward.TRAINING:
            self.end_micro_step(number)

    def end_step(self) -> None:
        """Starts to read this rank's updates, for `sync`."""
        if not self.modules:
            return
        if self._forward is _Forward.OUTSIDE_TRAINING and not self._records:
            self.refresh()
        self.end_micro_step(math.inf)  # For passes that no backward call followed.
        pairs = (statistics for _, *pair in self._records for statistics in pair)
        self._download = Download(torch.stack([self._start, *pairs]))

    def sync(self, may_have_run: bool) -> None:
        """Applies all ranks' updates in micro-step order. All ranks call it, after `end_step`."""
        if not self.modules:
            return
        if may_have_run or not self._download:
            self.end_step()
        assert self._download
        start, *pairs = self._download.get()
        width, steps = len(start), (micro_step for micro_step, _, _ in self._records)
        ours = [
            torch.cat([start.new_tensor([micro_step]), self._as_update(before, after)])
            for micro_step, before, after in zip(steps, pairs[::2], pairs[1::2], strict=True)
            if self._reports and not torch.equal(before, after)
        ]
        first = [start.new_zeros(1), start] if self._channel.rank == 0 else []
        joined = values.concatenate(self._channel, torch.cat([start[:0], *first, *ours]))
        assert joined is not None
        (_, *updates), total = joined.view(-1, 1 + width), joined[1 : 1 + width]
        for update in sorted(updates, key=lambda row: float(row[0])):  # Stable, so then by rank.
            total = self._apply(total, update[1:])
        self._write(total)
        self.refresh()

    def at_last_step(self) -> dict[int, Tensor]:
        """The statistics after the last step, by buffer id."""
        buffers = self._buffers()
        parts = self._start.split([each.numel() for each in buffers]) if buffers else ()
        return {
            id(buffer): part.view(buffer.shape).to(buffer.dtype)
            for buffer, part in zip(buffers, parts, strict=True)
        }

    def _buffers(self) -> list[Tensor]:
        counts = [module.num_batches_tracked for module in self.modules]
        pairs = ((module.running_mean, module.running_var) for module in self.modules)
        return [*counts, *(tensor for pair in pairs for tensor in pair)]

    def _read(self) -> Tensor:
        """Every norm's count of batches, and then every norm's statistics."""
        buffers, count = self._buffers(), len(self.modules)
        counts, statistics = torch.stack(buffers[:count]), torch.cat(buffers[count:])
        if devices.widest_float(counts.device) != torch.float64:
            counts, statistics = counts.cpu(), statistics.cpu()
        return torch.cat([counts.double(), statistics.detach().double()])

    def _write(self, flat: Tensor) -> None:
        tensors = [buffer.data.view(-1) for buffer in self._buffers()]
        device, parts = tensors[0].device, flat.split(sizes := list(map(len, tensors)))
        if devices.widest_float(device) == torch.float64:
            parts = transfers.upload(flat, device).split(sizes)
        else:  # float32 could not hold a large count.
            pairs = zip(parts, tensors, strict=True)
            parts = tuple(part.to(tensor.dtype).to(device) for part, tensor in pairs)
        foreach_copy_(tensors, parts)

    def _as_update(self, start: Tensor, record: Tensor) -> Tensor:
        """A record's count of batches, and its `b` before the division by all batches so far."""
        count = len(self.modules)
        batches = record[:count] - start[:count]
        kept, divisor = self._coefficients(start[:count], batches)
        return torch.cat([batches, record[count:] * divisor - start[count:] * kept])

    def _apply(self, total: Tensor, update: Tensor) -> Tensor:
        count = len(self.modules)
        kept, divisor = self._coefficients(total[:count], update[:count])
        statistics = (total[count:] * kept + update[count:]) / divisor
        return torch.cat([total[:count] + update[:count], statistics])

    def _coefficients(self, before: Tensor, batches: Tensor) -> tuple[Tensor, Tensor]:
        """The old value's factor and the divisor. Without momentum, all batches are averaged."""
        rows = [
            (1.0, 1.0)
            if added <= 0
            else (seen, seen + added)
            if module.momentum is None
            else ((1 - module.momentum) ** added, 1.0)
            for module, seen, added in zip(
                self.modules, before.tolist(), batches.tolist(), strict=True
            )
        ]
        kept, divisor = self._by_statistic(before.new_tensor(rows)).T
        return kept, divisor

    def _by_statistic(self, by_norm: Tensor) -> Tensor:
        widths = [2 * len(module.running_mean) for module in self.modules]
        repeats = transfers.upload(torch.tensor(widths, device="cpu"), by_norm.device)
        return by_norm.repeat_interleave(repeats, dim=0, output_size=sum(widths))


def _is_local(module: nn.Module) -> bool:
    is_norm = isinstance(module, BatchNorm)
    counts = getattr(module, "num_batches_tracked", None) is not None
    return is_norm and counts and not isinstance(module, nn.SyncBatchNorm)


def _before_forward(module: nn.Module, inputs: object) -> None:
    """Rereads the statistics before the first pass, as the script may have edited them."""
    if torch.compiler.is_compiling() or not module.training:
        return
    reference = job.state(_Owners).get(module)
    owner = reference and reference()
    if owner and owner._forward is not _Forward.TRAINING and not owner._records:
        owner._forward = _Forward.OUTSIDE_TRAINING
        if torch.is_grad_enabled() or current_micro_batch():
            owner.refresh()
            owner._forward = _Forward.TRAINING
