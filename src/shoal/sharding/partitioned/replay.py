"""The static schedule: learns the rounds of a step, so that later steps need not exchange them.

Note [Replay]
-------------
A *section* is the rounds between two engine calls that all ranks make, such as two steps. If all
ranks posted the same requests in a section, twice running, they take those as its *pattern*. They
decide that from the rounds alone, so they all decide alike.

The next such section is *replayed*. A rank compares each request with the pattern, and starts the
collectives at once. Only these rounds are still exchanged:

- The first, which shows that this is such a section and not, say, an evaluation.
- The last, in which the ranks arrive at the engine's call.
- Those that have ever led up to an *own call*, a call of the script's to `torch.distributed`, as a
  rank that waits there serves nobody. They are the rounds since the last pass ended.
- The ends of passes, if a rank may wait for an own call that it started earlier. That is so if the
  script sends messages, or the ranks have made different numbers of own calls.
- One whose gradients the reducer cannot send before it knows that every rank has them.

A rank whose request differs *departs*. The others do not know, so it first joins the pattern's
collectives up to the next exchanged round, with no gradients. There it says so, and all negotiate
for the rest of the section. So a departure costs one step's traffic at most. A rank also departs
before an own call that the pattern does not expect (`comm/watch.py`).

The departed rank may by then be several passes behind. The others wait for it at the ends of their
passes and before own calls, until all leave such a round together.
"""

from dataclasses import dataclass, field

from shoal.sharding.partitioned.negotiation import Round
from shoal.sharding.partitioned.requests import AFTER, RankState, Request

REPEATS = 2  # How often a section must run alike before it is replayed.
# A pattern that fails within so many replays needs twice the repeats next time, up to the limit.
_FEW_REPLAYS, _MOST_REPEATS = 8, 256
_MOST_PATTERNS, _MOST_ROUNDS = 16, 1 << 20


@dataclass
class _Pattern:
    requests: list[Request] = field(default_factory=list)
    exchanged: set[int] = field(default_factory=lambda: {0})  # Positions in `requests`.
    repeats: int = 0
    needed: int = field(default_factory=lambda: REPEATS)


class Replay:
    def __init__(self) -> None:
        self.is_allowed, self.sends_messages = True, False
        # By the engine call before the section, and its first request.
        self._patterns: dict[tuple[str, Request], _Pattern] = {}
        self._begin_section("")

    def _begin_section(self, call_before: str) -> None:
        self._call_before, self._position, self._passes_due = call_before, 0, 0
        self._pattern: _Pattern | None = None
        self._seen: list[Request] = []
        self._distinct: dict[Request, Request] = {}  # So that a long loop takes little memory.
        self._is_regular = True  # Whether all ranks have posted the same in every round.
        self.is_active = self._was_active = False
        self._exchanges_pass_ends = self._is_realigning = False
        self._last_pass_end = 0
        self._clear_own_record()

    def _clear_own_record(self) -> None:
        """It is about this rank alone, since the last exchange."""
        self._has_skipped = self.has_departed = False
        self.own_calls, self.before_own_calls = 0, set[int]()

    @property
    def may_be_ahead(self) -> bool:
        """Whether another rank may need this one, although this one has left its pass."""
        return self._has_skipped or self._is_realigning

    @property
    def expected(self) -> Request | None:
        """What all ranks are taken to request in the next round. None if it must be exchanged."""
        pattern = self._pattern
        if not (self.is_active and pattern) or self._position in pattern.exchanged:
            return None
        if self._position >= len(pattern.requests):
            return None
        request = pattern.requests[self._position]
        return None if self._exchanges_pass_ends and request.state in AFTER.values() else request

    def advance(self, request: Request) -> None:
        """Counts a round that was replayed."""
        self._record(request)
        self._has_skipped = True

    def note_own_call(self, is_message: bool, has_posted: bool) -> None:
        self.own_calls += 1
        self.sends_messages |= is_message
        if pattern := self._pattern:
            rounds = range(self._last_pass_end, self._position + has_posted)
            self.before_own_calls.update(each for each in rounds if each not in pattern.exchanged)

    def note_exchange(self, exchanged: Round) -> None:
        first, progress = exchanged.requests[0], exchanged.progress
        is_regular = all(request == first for request in exchanged.requests)
        if has_departed := any(each.has_departed for each in progress):
            is_regular, self._passes_due = False, max(each.passes for each in progress) + 1
        exchanged.passes_due = self._passes_due
        self._is_realigning |= has_departed or exchanged.holds_own_calls
        self._is_realigning &= not exchanged.is_aligned
        self._exchanges_pass_ends |= len({each.own_calls for each in progress}) > 1
        self._exchanges_pass_ends |= any(each.sends_messages for each in progress)
        self._clear_own_record()
        if pattern := self._pattern:
            pattern.exchanged.update(*(each.before_own_calls for each in progress))
        if all(request.state == RankState.IN_COLLECTIVE for request in exchanged.requests):
            self._end_section(is_regular, progress[0].call)
            return
        if is_regular and not self._position and self.is_allowed:
            pattern = self._pattern = self._find_pattern(first)
            self.is_active = self._was_active = pattern.repeats >= pattern.needed
        expected = pattern.requests[self._position : self._position + 1] if pattern else []
        self.is_active &= is_regular and expected == [first]
        self._is_regular &= is_regular
        self._record(first)

    def forget(self) -> None:
        """All ranks call it in the same round."""
        self._patterns.clear()
        self._pattern, self.is_active = None, False

    def _record(self, request: Request) -> None:
        if request.state in AFTER.values():
            self._last_pass_end = self._position
        self._position += 1
        self._is_regular &= self._position <= _MOST_ROUNDS
        if self._pattern and self._is_regular:
            self._seen.append(self._distinct.setdefault(request, request))

    def _find_pattern(self, first: Request) -> _Pattern:
        key = self._call_before, first
        self._patterns[key] = self._patterns.pop(key, _Pattern())
        if len(self._patterns) > _MOST_PATTERNS:
            del self._patterns[next(iter(self._patterns))]
        return self._patterns[key]

    def _end_section(self, is_regular: bool, call: str) -> None:
        is_regular &= self._is_regular
        if pattern := self._pattern:
            if is_regular and self._seen == pattern.requests:
                pattern.repeats += 1
            else:
                if self._was_active:
                    has_paid = pattern.repeats - pattern.needed >= _FEW_REPLAYS
                    pattern.needed = REPEATS if has_paid else min(2 * pattern.needed, _MOST_REPEATS)
                pattern.requests, pattern.repeats = self._seen, int(is_regular)
        self._begin_section(call)
