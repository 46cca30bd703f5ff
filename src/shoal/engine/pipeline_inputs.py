"""The micro-batches of a pipeline's call, each with what its passes on this rank must share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shoal.checkpoint.engine_state import EngineState
from shoal.data import seeds
from shoal.data.batches import to_device
from shoal.engine.calls import Calls
from shoal.parallel.input_check import digest_inputs
from shoal.parallel.pipeline import structure
from shoal.sharding.grads.order import MicroBatch, current_micro_batch

CALL = "forward_backward()"

Message = dict[str, Any]


@dataclass
class Input:
    batch: Any
    position: MicroBatch | None  # If it comes from `Engine.batches`.
    generators: dict[str, Any]  # Their states, with which each of its passes begins.
    digest: int | None
    is_filler: bool = False  # It only keeps this rank's experts at work for other replicas.
    outcome: Message | None = None
    unsent: Message | None = None  # From the last scheduled pass, if that was not its last.
    reached: int = 0  # A bit for each parameter that it has given a gradient here.


def read_inputs(micro_batches: Iterable[Any], seed_of: Callable[[int], int]) -> Iterator[Input]:
    """`seed_of` is for those that `Engine.batches` has not seeded, by their numbers."""
    for number, batch in enumerate(micro_batches):
        if position := current_micro_batch():  # The step checks that ranks agree on those.
            yield Input(batch, position, seeds.read_generators(), None)
            continue
        with seeds.seeded(seed_of(number)):
            generators = seeds.read_generators()
        digest = None if batch is None else digest_inputs(structure.flatten([batch]))
        yield Input(batch, None, generators, digest)


def make_fillers(
    inputs: list[Input], counts: tuple[int, ...], state: EngineState, calls: Calls
) -> list[Input]:
    """Up to the most that any rank has. One with none borrows another's. All ranks call it."""
    batch, channel = inputs[-1].batch if inputs else None, state.channel
    if not all(counts):
        lender = counts.index(max(counts))
        with calls.collective(CALL):
            with channel.sync_errors():
                lent = structure.encode(batch) if channel.rank == lender else None
            borrowed = structure.decode(channel.broadcast(lent, lender))
        batch = batch if inputs else to_device(borrowed, state.model.placement.device)
    with seeds.seeded(0):
        generators = seeds.read_generators()
    return [Input(batch, None, generators, None, True) for _ in range(max(counts) - len(inputs))]
