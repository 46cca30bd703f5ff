"""The iterator of `eval_batches`, which gives a lost rank's samples to the others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shoal.data.batches import read_epoch, to_device
from shoal.data.loader import LocalBatch, RankLoader
from shoal.data.seeds import derive_seed
from shoal.engine.survival.survivor import Survivor
from shoal.errors import ConfigError
from shoal.job import job

if TYPE_CHECKING:
    from shoal.engine.survival.engine import SurvivingEngine


def read_for_evaluation(engine: "SurvivingEngine", loader: RankLoader) -> Iterator[Any]:
    """This rank's micro-batches, and then its part of those that lost ranks had taken."""
    survivor, seed = job.state(Survivor), derive_seed(engine._config.seed, "evaluation")
    size = loader.micro_batch_size
    lazy = replace(loader, batch_size=size, rank=0, replicas=[[0]], num_workers=0, is_lazy=True)

    def gather(value: Any) -> tuple[int, int, list[Any]]:
        values = engine._mesh.per_replica(engine._calls.all_gather("eval_batches()", value))
        return engine._mesh.data.rank, engine._mesh.data.size, values

    def load(batch: LocalBatch) -> Any:
        assert batch.load
        return to_device(batch.load(0).contents, engine.device)

    if engine._is_joining:
        return
    rank, ranks, _ = survivor.call(lambda: gather(None))
    own = replace(loader, batch_size=size * ranks, rank=rank, replicas=[[r] for r in range(ranks)])
    for batch in read_epoch(engine._comparing_streams(replace(own, is_lazy=False)), seed):
        yield from (to_device(each.contents, engine.device) for each in batch.micro_batches)
    extras: list[int] = []
    while True:
        place, count, shares = survivor.call(lambda: gather([rank, extras]))
        done, residues = {n for _, theirs in shares for n in theirs}, {first for first, _ in shares}
        if not survivor.is_in_call:
            survivor.evaluators = survivor.members
        if len(residues) == ranks:
            return
        if loader.is_iterator:
            raise ConfigError(
                "A rank was lost, and an iterator cannot be read again for its samples."
            )
        batches = enumerate(read_epoch(lazy, seed))
        missing = (
            each for each in batches if each[0] % ranks not in residues and each[0] not in done
        )
        turn = -1
        for turn, (number, batch) in enumerate(missing):
            if turn % count == place:
                extras.append(number)
                yield load(batch)
        if turn < 0:
            return
