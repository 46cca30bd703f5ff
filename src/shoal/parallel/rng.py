"""Dropout under model parallelism, after Megatron-LM's RNG tracker."""

import torch

from shoal.system import devices


class RngTracker:
    """A replica's ranks draw the same random numbers, except between `fork` and `restore`.

    There each has its own, and may draw more or fewer, since it holds a different slice.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._states: list[tuple[devices.Generator, torch.Tensor]] = []

    def fork(self) -> None:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        self._states = [(generator, generator.get_state()) for generator in devices.generators()]
        for generator, _ in self._states:
            generator.manual_seed(seed + self._rank)

    def restore(self) -> bool:
        """Returns whether it was forked."""
        states, self._states = self._states, []
        for generator, state in states:
            generator.set_state(state)
        return bool(states)
