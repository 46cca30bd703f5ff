"""What the ranks tell one another in a step, and the checks that they agree.

They all-reduce digests and exact sums, whose size depends neither on the model nor on the ranks.
Only if a digest differs, or a rank has a problem, do they also gather each rank's whole report.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from shoal._utils.formatting import describe_by_rank
from shoal.checkpoint.engine_state import EngineState
from shoal.comm.control import totals
from shoal.engine.loss_weights import ShareCheck, Weight, counted, find_divisor, plain_form
from shoal.errors import MismatchError, ShoalError, pack_error
from shoal.optim.optimizers import repr_digest
from shoal.parallel.parallel_model import ParallelModel

_SAME_LOSS_STEPS = 3


class Report(NamedTuple):
    problem: ShoalError | None  # Something that this rank has done wrong.
    mismatch: MismatchError | None  # A difference from its peers, which their problems may explain.
    losses: list[tuple[Weight, float]]
    has_unweighted: bool  # As in `ReadLosses`.
    uses_own_loader: bool
    squares: int  # The `fixed_sum` of the squares of the gradient's elements that it counts.
    has_news: bool  # Whether the ranks must exchange more after the update.
    plain_calls: int  # How many of the losses came from `loss.backward()`.
    settings: dict[str, str] | None  # Such as hyperparameters. None if the rank pauses the step.


class StepTotals(NamedTuple):
    divisor: float  # Of a mean.
    loss: float  # The weighted sum.
    norm: float  # Of the gradient before its division.
    has_unweighted: bool
    has_news: bool
    is_weighted: bool  # Whether the divisor is the sum of the losses' weights.
    pauses: bool


class ReportExchange:
    def __init__(self, state: EngineState, parallel: ParallelModel | None) -> None:
        self._state, self._parallel = state, parallel
        self._shares, self._same_loss_steps = ShareCheck(), 0

    def exchange(self, report: Report) -> StepTotals:
        """If any rank reports an error, or they disagree, all raise."""
        state, replica = self._state, self._state.mesh.replica
        weights = [weight for weight, _ in report.losses]
        weighted = [(weight.value, loss) for weight, loss in report.losses if weight.value]
        settings, form = report.settings, plain_form(weights)
        is_weighted = len(weights) > report.plain_calls
        is_plain = form is not None and not (report.problem or report.mismatch)
        is_first = replica.rank == 0
        # A replica's ranks cancel out, if their losses are identical.
        balance = hash(tuple(weighted)) % 2**32 * (replica.size - 1 if is_first else -1)
        terms: dict[str, Sequence[float]] = {
            "weights": [weight.value for weight in counted(weights)] * is_first,
            "losses": [weight * loss for weight, loss in weighted] * is_first,
            "flags": [bool(weighted) << 34 | report.has_unweighted << 17 | report.has_news],
            "kinds": [is_weighted << 34 | bool(report.plain_calls) << 17 | (settings is None)],
            "balance": [balance],
        }
        facts = {
            "report": (is_plain, form, settings, state.position.last_batch),
            "losses": weighted,
        }
        sums = {name: totals.fixed_sum(each) for name, each in terms.items()}
        agreed, total = totals.all_reduce(state.channel, facts, sums | {"squares": report.squares})
        any_weighted, any_plain, pauses = _counters(total["kinds"])
        if any_weighted and any_plain:
            state.channel.raise_on_all(
                ShoalError(
                    "The step has gradients from engine.backward(), which averages its calls, and "
                    "from loss.backward(), which adds them up. Use one of the two."
                )
            )
        if is_plain and "report" in agreed and not total["balance"]:
            divisor = find_divisor(weights[:1], total["weights"])
        else:
            divisor = self._check_in_full(report, {} if pauses else settings or {})
        are_same = "losses" in agreed and state.mesh.data.size > 1 and report.uses_own_loader
        self._warn_of_same_losses(are_same and any(loss for _, loss in weighted))
        has_losses, has_unweighted, has_news = _counters(total["flags"])
        return StepTotals(
            state.mesh.data.size if any_plain else divisor,
            total["losses"] if has_losses else math.nan,
            math.sqrt(total["squares"]),
            has_unweighted,
            has_news,
            any_weighted,
            pauses,
        )

    def require_same_settings(self, settings: dict[str, str]) -> None:
        self._state.channel.require_same(
            settings, "hyperparameters", "Change them, and step schedulers, on every rank."
        )

    def _check_in_full(self, report: Report, settings: dict[str, str]) -> float:
        state, channel = self._state, self._state.channel
        errors = [error and pack_error(error) for error in (report.problem, report.mismatch)]
        ours = [*errors, repr_digest(settings), *state.position.last_batch, report.losses]
        problems, mismatches, digests, batches, samples, terms = zip(
            *channel.all_gather(ours), strict=True
        )
        channel.raise_any(problems, report.problem)
        if self._parallel:
            self._parallel.check_replicas(
                [[(weight[0], loss) for weight, loss in theirs if weight[0]] for theirs in terms]
            )
        if len(set(digests)) > 1:
            self.require_same_settings(settings)
        _require_same_batch(batches, samples)
        channel.raise_any(mismatches, report.mismatch)
        by_replica: list[Any] = state.mesh.per_replica(terms)
        weights = [[Weight(*weight) for weight, _ in theirs] for theirs in by_replica]
        try:
            self._shares.check(weights)
            return find_divisor([each for theirs in weights for each in theirs])
        except ShoalError as error:
            channel.raise_on_all(error)

    def _warn_of_same_losses(self, are_same: bool) -> None:
        """Replicas whose losses are identical step after step are training on the same samples."""
        self._same_loss_steps = self._same_loss_steps + 1 if are_same else 0
        if self._same_loss_steps == _SAME_LOSS_STEPS and self._state.channel.rank == 0:
            warnings.warn(
                f"All ranks have had the same losses for {_SAME_LOSS_STEPS} steps, so they are "
                "training on the same samples. Use engine.batches(), or give your DataLoader a "
                "DistributedSampler.",
                stacklevel=7,
            )


def _counters(total: float) -> list[bool]:
    """Whether each of three flags, which were added up in one number, is set on any rank."""
    return [bool(int(total) >> at & 2**17 - 1) for at in (34, 17, 0)]


def _require_same_batch(batches: Sequence[str], samples: Sequence[str]) -> None:
    for what, by_rank in (
        ("are at different batches", batches),
        ("have different samples, with the digests", samples),
    ):
        if len(set(by_rank) - {""}) > 1:
            raise MismatchError(
                f"The ranks {what}:\n{describe_by_rank(by_rank)}\nEvery rank must call batches() "
                "alike, with the whole dataset. If it is random, seed it alike on all."
            )
