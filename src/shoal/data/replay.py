"""The stretch of a script, run again after a load, that the saved run had been through.

Its calls of `batches` give nothing, but the code between them runs. What that code does to the
engine has been done already, so it is left out or undone.
"""

import copy
from collections.abc import Sequence
from typing import Any

from shoal.data import seeds
from shoal.data.digests import digest_sample

Groups = Sequence[dict[str, Any]]


class Replay:
    def __init__(self, groups: Groups, saves: int, edits: int) -> None:
        """Once the optimizers' `groups` and the generators are as they were saved.

        The saved run had made `saves` and `edits` since its last call ended.
        """
        self._groups, self._saves, self._edits = groups, saves, edits
        self._saved, self._generators = self._read(), dict(seeds.generator_states())
        self._at_first_call: Groups = ()
        self.calls = 0  # Those yet to come, once the first has been made.

    def begin_call(self, calls: int, is_unfinished: bool) -> None:
        """It is the first of `calls` that are left. The last of them may be unfinished."""
        is_first, self.calls = not self._at_first_call, calls - 1
        # What the script changed between the load and its first call is its own choice.
        self._at_first_call = self._at_first_call or self._read() or [{}]
        if calls == 1 and not (is_first and is_unfinished):
            self._go_back()

    def has_drawn(self) -> bool:
        """Whether the script has drawn random numbers since the load."""
        return digest_sample(seeds.generator_states()) != digest_sample(self._generators)

    def skips_save(self) -> bool:
        """Whether the saved run made this save, and with other weights than today's."""
        if self._at_first_call and not self.calls and self._saves:
            self._go_back()
            self._saves -= 1
            return self._saves > 0 and self._edits > 0
        return self.calls > 0

    def skips_edit(self) -> bool:
        """Whether the saved run made this edit, so that the weights have it already."""
        if self._at_first_call and not self.calls and self._edits:
            self._edits -= 1
            return True
        return self.calls > 0

    def _go_back(self) -> None:
        """Undoes what the script has done again, as by stepping a scheduler."""
        seeds.set_generator_states(self._generators)
        for group, first, saved in zip(
            self._groups, self._at_first_call, self._saved, strict=False
        ):
            changed = (key for key in saved if repr(group.get(key)) != repr(first.get(key)))
            group.update({key: copy.deepcopy(saved[key]) for key in changed})

    def _read(self) -> Groups:
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self._groups
        ]
