"""The ranks of a replica draw the same numbers, but for what each has a part of."""

import torch

from shoal.data.seeds import torch_generators


class Fork:
    """Between `enter` and `leave` each rank has numbers of its own, and may draw more or fewer."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._states: list[tuple[torch.Generator, torch.Tensor]] = []

    def enter(self) -> None:
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        self._states = [(generator, generator.get_state()) for generator in torch_generators()]
        for generator, _ in self._states:
            generator.manual_seed(seed + self._rank)

    def leave(self) -> None:
        while self._states:
            generator, state = self._states.pop()
            generator.set_state(state)
