"""Handles the part of a restarted script that the saved run had already executed.

Its calls of `batches` yield nothing, but the code between them runs. The checkpoint already has
that code's effects on the engine, so they are skipped or undone.
"""

import copy
from collections.abc import Sequence
from typing import Any

from shoal.data import seeds
from shoal.data.digests import digest_sample

Groups = Sequence[dict[str, Any]]


class Replay:
    def __init__(self, groups: Groups, saves: int, edits: int) -> None:
        """Make it after the optimizers' `groups` and the generators have been restored.

        The saved run had made `saves` and `edits` since its last call ended.
        """
        self._groups, self._saves, self._edits = groups, saves, edits
        self._saved, self._generators = self._copy_groups(), dict(seeds.generator_states())
        self._at_first_call: Groups = ()
        self.calls = 0  # The calls left to replay. It is set by the first.

    def begin_call(self, calls: int, is_unfinished: bool) -> None:
        """`calls` are left to replay, including this one. The last may be unfinished."""
        is_first, self.calls = not self._at_first_call, calls - 1
        # Changes that the script made between the load and its first call are deliberate.
        self._at_first_call = self._at_first_call or self._copy_groups() or [{}]
        if calls == 1 and not (is_first and is_unfinished):
            self._roll_back()

    def has_drawn(self) -> bool:
        """Whether the script has drawn random numbers since the load."""
        return digest_sample(seeds.generator_states()) != digest_sample(self._generators)

    def should_skip_save(self) -> bool:
        """Whether the saved run made this save, with weights other than the loaded ones."""
        if self._at_first_call and not self.calls and self._saves:
            self._roll_back()
            self._saves -= 1
            return self._saves > 0 and self._edits > 0
        return self.calls > 0

    def should_skip_edit(self) -> bool:
        """Whether the saved run made this edit, so that the weights have it already."""
        if self._at_first_call and not self.calls and self._edits:
            self._edits -= 1
            return True
        return self.calls > 0

    def _roll_back(self) -> None:
        """Undoes what the script has repeated, such as a scheduler's steps."""
        seeds.set_generator_states(self._generators)
        versions = zip(self._groups, self._at_first_call, self._saved, strict=False)
        for group, first, saved in versions:
            changed = (key for key in saved if repr(group.get(key)) != repr(first.get(key)))
            group.update({key: copy.deepcopy(saved[key]) for key in changed})

    def _copy_groups(self) -> Groups:
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self._groups
        ]
