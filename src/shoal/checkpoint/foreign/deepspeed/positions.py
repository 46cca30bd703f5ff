"""Finds whose state an optimizer holds in stage 0, where a rank lists its parameters unnamed.

A pipeline's stage lists its tied modules and then its layers. An expert-parallel rank lists the
dense parameters and its own experts. The loading model has them all.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from shoal.checkpoint.foreign import flat
from shoal.checkpoint.format.contents import SavedGroup
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import State, find_stored

TIED = re.compile(r"(tied_modules\.[^.]+)\.(.+)")
EXPERT = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]{1,9})(\..+)")
_ELEMENTWISE = ("exp_avg", "momentum_buffer", "square_avg", "sum")  # Shaped as their parameter.

Found = dict[int, tuple[StoredTensor | None, State]]  # Master weights and states, by parameter.


@dataclass
class _PartedGroup(SavedGroup):
    parts: Sequence[SavedGroup] = ()  # As each rank saved it.

    @classmethod
    def of(cls, parts: Sequence[SavedGroup]) -> Self:
        settings = {key: value for part in parts for key, value in part.settings.items()}
        states = [state for part in parts for state in part.unnamed]
        return cls(settings, [], states, find_stored([part.masters for part in parts]), parts=parts)


class StagesGroup(_PartedGroup):
    """Its parts are the stages of a pipeline."""


class ExpertsGroup(_PartedGroup):
    """Its parts are the expert-parallel ranks."""


@dataclass
class Positions:
    """The loading model's parameters, by their index."""

    names: Sequence[str]
    shapes: Sequence[flat.Shape]
    pair_up: Callable[[SavedGroup, list[int]], Found]  # Empty if the parameters do not fit.

    def match(self, saved: list[SavedGroup], groups: list[list[int]]) -> list[Found]:
        """`groups` are the loading optimizer's. A saved group that fits none gets nothing."""
        if parted := [group for group in saved if isinstance(group, ExpertsGroup)]:
            return self._match_experts(parted, groups) or [{} for _ in saved]
        return [
            self._match_stages(group, members)
            if isinstance(group, StagesGroup)
            else self.pair_up(group, members)
            for group, members in zip(saved, groups, strict=False)
        ]

    def _take(self, part: SavedGroup, members: list[int]) -> Found:
        """Pairs the part with as many of the first members as it has room for."""
        count = len(part.unnamed)
        if isinstance(part.masters, StoredTensor):
            ends = itertools.accumulate(math.prod(self.shapes[index]) for index in members)
            count = sum(end <= part.masters.size for end in ends)
        found = self.pair_up(part, members[:count])
        shapes = (
            (array.shape, self.shapes[index])
            for index, (_, state) in found.items()
            for array in elementwise(state)
        )
        return found if all(theirs == ours for theirs, ours in shapes) else {}

    def _match_stages(self, group: StagesGroup, members: list[int]) -> Found:
        """No file says which stage had which layers, so there must be just one way that fits."""
        if not group.masters and not any(group.unnamed):
            return {index: (None, {}) for index in members}
        if any(isinstance(part, ExpertsGroup) and len(part.parts) > 1 for part in group.parts):
            return {}  # A stage's experts are then not in the model's order.
        ties: dict[str, list[int]] = {}
        layers: list[int] = []
        for index in members:
            match = TIED.fullmatch(self.names[index])
            (ties.setdefault(match[1], []) if match else layers).append(index)

        def search(parts: list[SavedGroup], found: Found) -> Iterator[Found]:
            if not parts:
                yield from [found] * (len(found) == len(members))
                return
            rest = [index for index in layers if index not in found]
            for front in fronts(parts[0], [], found):
                taken = self._take(parts[0], front + rest)
                copies = (tie for tie in ties.values() if tie[0] in front and tie[0] in found)
                is_whole = taken and len(taken) >= len(front)
                if is_whole and all(_are_tied(tie, taken, found) for tie in copies):
                    yield from search(parts[1:], taken | found)

        def fronts(part: SavedGroup, front: list[int], found: Found) -> Iterator[list[int]]:
            """The tied modules that a stage may begin with. New ones come in the model's order."""
            yield front
            others = [tie for tie in ties.values() if tie[0] not in front]
            new = [tie for tie in others if tie[0] not in found]
            for tie in [tie for tie in others if tie[0] in found] + new[:1]:
                if _may_begin(part, longer := front + tie, self.shapes):
                    yield from fronts(part, longer, found)

        ways = list(itertools.islice(search([p for p in group.parts if p.unnamed], {}), 2))
        return ways[0] if len(ways) == 1 else {}

    def _match_experts(self, saved: list[ExpertsGroup], groups: list[list[int]]) -> list[Found]:
        experts = {i: m for i, name in enumerate(self.names) if (m := EXPERT.fullmatch(name))}
        totals = dict(sorted((match[1], int(match[2]) + 1) for match in experts.values()))
        size, is_split = len(saved[0].parts), any(g.settings.get("moe") for g in saved)
        owners = {i: int(match[2]) * size // totals[match[1]] for i, match in experts.items()}
        if len({group.settings.get("name") for group in saved if group.settings.get("moe")}) > 1:
            return []  # Layers of several `ep_size`s, and no file says which has which.
        matched: list[Found] = [{} for _ in saved]
        for rank in range(size):
            local = [[i for i in members if owners.get(i, rank) == rank] for members in groups]
            queue = [i for members in local for i in members if i in experts and is_split]
            if is_split:
                local = [[i for i in members if i not in experts] for members in local]
            dense = filter(None, local)
            for group, found in zip(saved, matched, strict=True):
                if group.settings.get("moe"):
                    taken = self._take(group.parts[rank], queue)
                    queue = queue[len(taken) :]
                else:
                    taken = self._take(group.parts[rank], members := next(dense, []))
                    taken = taken if len(taken) == len(members) else {}
                if not taken:
                    return []
                found |= taken | found
        return matched


def _may_begin(part: SavedGroup, members: list[int], shapes: Sequence[flat.Shape]) -> bool:
    """A quick test, which keeps the search small."""
    if isinstance(part.masters, StoredTensor):
        return sum(math.prod(shapes[index]) for index in members) <= part.masters.size
    return len(members) <= len(part.unnamed)


def _are_tied(tie: list[int], first: Found, second: Found) -> bool:
    """A tied weight has the same gradients in all stages. Its module's other weights do not."""
    pairs = ((elementwise(first[index][1]), elementwise(second[index][1])) for index in tie)
    return any(all(map(flat.rounds_to, *pair)) for pair in pairs)


def elementwise(state: State) -> list[StoredTensor]:
    return find_stored([state.get(name) for name in _ELEMENTWISE])
