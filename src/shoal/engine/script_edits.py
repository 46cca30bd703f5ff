"""What a script has changed beside the gradient: weights, optimizer state and weight averages.

Such a change is its rank's own until a collective call that depends on it. See the note in
`sharding/remote_shards.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shoal.checkpoint.engine_state import EngineState
from shoal.engine.averages import Averages
from shoal.engine.calls import Calls
from shoal.engine.optimizer_state import GatheredState
from shoal.errors import MismatchError
from shoal.optim.optimizers import repr_digest
from shoal.optim.wrapper import OptimizerWrapper


class ScriptEdits:
    def __init__(self, state: EngineState, calls: Calls) -> None:
        self._state, self._model, self._calls = state, state.model, calls
        self.states: dict[OptimizerWrapper, GatheredState] = {}
        self.averages = Averages(state.model)

    def are_due(self) -> bool:
        """Whether the ranks have anything to compare, other than edits of the weights."""
        is_edited = any(state.describe_edits() for state in self.states.values())
        return is_edited or bool(self._model.max_norm.modules) or any(self.averages.news())

    def start_finding(self) -> Callable[[], dict[int, bool]]:
        """Starts to look for edits of the weights. Raises for changes that cannot be kept."""
        finish = self._model.start_finding_edits()
        self._state.shards.refresh()
        for state in self.states.values():
            state.check_not_loaded_in_place()
        return finish

    def describe(self) -> dict[str, str]:
        """What must be equal on all ranks, other than the weights."""
        facts = (state.describe_edits() for state in self.states.values())
        return {name: fact for each in facts for name, fact in each.items()}

    def share_rows(self, call: str) -> None:
        """All ranks call it, just before the collective call that commits."""
        if (max_norm := self._model.max_norm).modules:
            max_norm.write_rows(self._calls.all_gather(call, max_norm.read_rows()))

    def summarize(self, weights: dict[int, bool]) -> list[Any]:
        """What `commit` must know of each rank. `weights` is the result of `start_finding`."""
        return [bool(weights), self.averages.news()]

    def commit(self, weights: dict[int, bool], summaries: Sequence[list[Any]]) -> None:
        """All ranks call it, once they have agreed in `describe`."""
        have_weights, news = zip(*summaries, strict=True)
        self.averages.agree(news)
        self.averages.catch_up()
        for state in self.states.values():
            state.commit()
        if any(have_weights):
            self._model.commit_edits(weights)

    def discard(self) -> None:
        for state in self.states.values():
            state.discard()

    def before_update(self) -> None:
        self.discard()
        self.averages.catch_up()
        self._model.edits.note_step()

    def close(self) -> None:
        self.averages.close()
        self.states.clear()

    @contextmanager
    def one_model(self, call: str) -> Iterator[None]:
        """Like `committed`. In it, DiLoCo's workers all have the mean of their weights."""
        with self.committed(call):
            self.merge_workers()
            try:
                yield
            finally:
                self.separate_workers()

    def merge_workers(self) -> None:
        if diloco := self._state.shards.diloco:
            diloco.show_mean()

    def separate_workers(self) -> None:
        if diloco := self._state.shards.diloco:
            self._state.channel.barrier()  # No rank is still reading the mean.
            diloco.finish_restore()

    @contextmanager
    def committed(self, call: str) -> Iterator[None]:
        """The context of a collective call, other than the step, that uses the stored weights."""
        channel = self._state.channel
        self.share_rows(call)
        with self._calls.collective(call):
            with channel.sync_errors():
                weights, facts = self.start_finding()(), self.describe()
            facts |= self.averages.describe()
            gathered = channel.all_gather([repr_digest(facts), self.summarize(weights)])
            digests, summaries = zip(*gathered, strict=True)
            try:
                if len(set(digests)) > 1:
                    channel.require_same(facts, "edits", "Make them on every rank.", "as it was")
            except MismatchError:
                self.discard()
                raise
            self.commit(weights, summaries)
            yield
