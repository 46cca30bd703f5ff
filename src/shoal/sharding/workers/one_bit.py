"""The exchanges of the 1-bit optimizers (Tang et al., 2021): exact, and then of signs alone.

Each worker *serves* a part of each parameter. The workers send it the signs of their momenta for
that part, and it sends the signs of their mean back. Both add what that loses to the next step's.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from shoal._native import NORM_BLOCK
from shoal.comm import compression
from shoal.comm.flat_collectives import divide_blocks
from shoal.optim.one_bit import OneBit
from shoal.optim.wrapper import OptimizerWrapper, Shard
from shoal.sharding.method_state import ArrayPart, Method, SavedState
from shoal.sharding.placement import Placement
from shoal.sharding.workers.group import WorkerGroup

_WORKER, _SERVER = "worker_error", "server_error"


class OneBitExchange(Method):
    name = "1-bit"

    def __init__(
        self, group: WorkerGroup, placement: Placement, parameters: Sequence[nn.Parameter]
    ) -> None:
        self._group, self._placement, self._parameters = group, placement, parameters
        self._specs = placement.layout.specs
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        # By index, the errors of all elements and of the served ones. Both are padded to rows.
        self._errors: dict[int, tuple[Tensor, Tensor]] = {}

    def average_gradients(
        self, shards: Mapping[int, Shard], holders: Mapping[int, OptimizerWrapper]
    ) -> None:
        """Exactly, for all but the parameters whose warm-up is over. All ranks call it."""
        exact = []
        for index, shard in shards.items():
            wrapper, parameter = holders.get(index), self._parameters[index]
            optimizer = wrapper.optimizer if wrapper else None
            state = wrapper.local_state.get(parameter, {}) if wrapper else {}
            if not isinstance(optimizer, OneBit) or optimizer.is_warming_up(state):
                exact.append(shard.gradient)
        self._group.average(exact)

    def average_signs(self, momenta: Mapping[nn.Parameter, Tensor]) -> None:
        """Replaces these whole arrays by what the workers agree on."""
        group, rank = self._group, self._group.rank
        ours = {self._indices[parameter]: values for parameter, values in momenta.items()}
        parts: list[list[Tensor]] = [[] for _ in range(group.size)]  # By server.
        for index, values in ours.items():
            error, _ = self._errors_of(index, values)
            error[: values.numel()] += self._specs[index].flatten(values)
            rows = self._take_signs(error, values.numel()).view(-1, compression.row_bytes(1))
            for part, (start, stop) in zip(parts, pairwise(self._bounds(index)), strict=True):
                part.append(rows[start // NORM_BLOCK : stop // NORM_BLOCK].flatten())
        sends = list(map(torch.cat, parts))
        lengths = [len(each) // compression.row_bytes(1) * NORM_BLOCK for each in sends]
        with group.guard():
            work, receive = compression.scatter_quantized(
                group.collectives, sends, lengths[rank], 1
            )
            work.wait()
        mean = compression.dequantize(sends[rank], 1)
        for theirs in receive():
            compression.accumulate(mean, theirs, 1)
        served, at = [], 0
        for index in ours:
            error, count = self._errors[index][1], len(self._served(index))
            error[:count] += mean[at : at + count].div_(group.size)
            served.append(self._take_signs(error, count))
            at += len(error)
        with group.guard():
            bounds = [0, *accumulate(lengths)]
            agreed = compression.all_gather(group.collectives, torch.cat(served), bounds, 1)
        cuts = (pairwise(compression.byte_bounds(self._bounds(index), 1)) for index in ours)
        sizes = [[b - a for a, b in each] for each in cuts]
        pieces = agreed.split([each[server] for server in range(group.size) for each in sizes])
        for number, (index, values) in enumerate(ours.items()):
            flat = compression.dequantize(torch.cat(pieces[number :: len(ours)]), 1)
            values.copy_(self._specs[index].shaped(flat[: values.numel()]))

    def parts(self) -> Iterator[ArrayPart]:
        group = self._group
        for index, (worker, server) in self._errors.items():
            size, served = self._specs[index].size, self._served(index)
            yield ArrayPart(_WORKER, index, size, 0, worker[:size], group.rank, group.size)
            yield ArrayPart(_SERVER, index, size, served.start, server[: len(served)])

    def restore(self, saved: SavedState) -> None:
        """The mean of the workers' errors stays as it was, whatever their number."""
        self._errors.clear()
        group, device = self._group, self._placement.device
        for index, span in self._placement.updated_spans.items() if group.size > 1 else ():
            if saved.size(_WORKER, index) == len(span):
                like = torch.empty(0, dtype=self._specs[index].precise_dtype, device=device)
                (worker, server), served = self._errors_of(index, like), self._served(index)
                saved.read(_WORKER, index, 0, worker[: len(span)], group.rank, group.size)
                saved.read(_SERVER, index, served.start, server[: len(served)])

    @staticmethod
    def _take_signs(error: Tensor, count: int) -> Tensor:
        """Leaves in its first `count` elements what the signs lack."""
        rows = compression.quantize(error, 1)
        compression.accumulate(error, rows, 1, sign=-1)[count:] = 0
        return rows

    def _bounds(self, index: int) -> Sequence[int]:
        return divide_blocks(self._specs[index].padded_size // NORM_BLOCK, self._group.size)

    def _served(self, index: int) -> range:
        start, stop = self._bounds(index)[self._group.rank : self._group.rank + 2]
        return range(self._specs[index].size)[start:stop]

    def _errors_of(self, index: int, like: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self._errors:
            bounds, rank = self._bounds(index), self._group.rank
            served = bounds[rank + 1] - bounds[rank]
            self._errors[index] = like.new_zeros(bounds[-1]), like.new_zeros(served)
        return self._errors[index]
