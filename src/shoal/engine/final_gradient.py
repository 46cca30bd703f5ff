"""A step's reduced gradient, of which each rank serves its shards to the others."""

from dataclasses import dataclass
from typing import Any

from shoal.comm.control.totals import fixed_sum_of_array
from shoal.errors import ShoalError
from shoal.optim.wrapper import Shard
from shoal.sharding.sharded_model import ShardedModel


@dataclass(frozen=True)
class FinalGradient:
    """A fully reduced gradient. A backward call can add to it only by carrying it over."""

    shards: dict[int, Shard]  # By parameter index. They hold the sum, which is not yet divided.
    indices: list[int]  # The parameters that have a gradient, here or on other ranks.
    divisor: float
    norm: float
    loss: float
    block_scale: float  # From the norm blocks, as they were measured, to the divided gradient.


class ServedGradient:
    """Its readers run on another thread. See the note in `sharding/remote_shards.py`."""

    def __init__(self, model: ShardedModel) -> None:
        self._placement, self._remote = model.placement, model.remote
        self._find_blocks = model.placement.squares_by_parameter
        self.final: FinalGradient | None = None

    def piece(self, index: int) -> Any:
        final, side = self._require_final(), self._remote.side
        shard = final.shards.get(index)
        copy = side.read(self._placement.owned_gradient(index, shard), copy=True) if shard else None
        self._require_final(final)
        return self._remote.piece(index, {} if copy is None else {"values": copy})

    def squares(self) -> list[tuple[int, str]]:
        self._require_final()
        blocks, side = self._find_blocks(), self._remote.side
        totals = {i: fixed_sum_of_array(side.read(b).double().numpy()) for i, b in blocks.items()}
        return [(index, hex(total)) for index, total in totals.items()]

    def detach(self) -> None:
        """Keeps what the placement frees when it closes."""
        self._find_blocks = self._find_blocks().copy

    def _require_final(self, earlier: FinalGradient | None = None) -> FinalGradient:
        if not (final := self.final) or (earlier or final).shards is not final.shards:
            raise ShoalError(
                "The last step's gradient is gone, as another rank has begun its next backward "
                "pass. Read `.grad` before the step, or on every rank."
            )
        return final
