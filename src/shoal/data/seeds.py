"""Random numbers that depend on where in the run they are drawn, and not on which rank."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_loans: list[dict[str, Any]] = []


def derive_seed(*parts: object) -> int:
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_generators(seed: int) -> None:
    """Torch's, and Python's and NumPy's, from which augmentations often draw."""
    for generator in torch_generators():
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % (1 << 32))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The generators go back to their states afterwards, whatever this rank drew meanwhile."""
    states = read_generators()
    seed_generators(seed)
    try:
        yield
    finally:
        write_generators(states)


@contextmanager
def generators_lent() -> Iterator[None]:
    """Restores them when the last borrower is done. Zipped loops do not end in reverse order."""
    _loans.append(generator_states())
    try:
        yield
    finally:
        states = _loans.pop()
        if not _loans:
            write_generators(states)


def generator_states() -> dict[str, Any]:
    """By name. Inside a loop over micro-batches, the states that the loop will go back to."""
    return _loans[0] if _loans else read_generators()


def set_generator_states(states: dict[str, Any]) -> None:
    """For a process that has no GPU, a GPU's state is left out."""
    if _loans:
        _loans[0].update(states)
    else:
        write_generators(states)


def read_generators() -> dict[str, Any]:
    torchs = {generator.device.type: generator.get_state() for generator in torch_generators()}
    return torchs | {"python": random.getstate(), "numpy": np.random.get_state()}


def write_generators(states: dict[str, Any]) -> None:
    for generator in torch_generators():
        if generator.device.type in states:
            generator.set_state(states[generator.device.type])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


def torch_generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():  # As in a forked data worker, too.
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]
