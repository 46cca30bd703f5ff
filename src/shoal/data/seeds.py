"""Random numbers that depend on where in the run they are drawn, and not on which rank."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shoal.job import job


class _SetAside(list[dict[str, Any]]):
    """The states of the generators at the start of each loop over micro-batches that is running."""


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
def preserving_generators() -> Iterator[None]:
    """Restores them when the last such block ends. Zipped loops do not end in reverse order."""
    (set_aside := job.state(_SetAside)).append(generator_states())
    try:
        yield
    finally:
        states = set_aside.pop()
        if not set_aside:
            write_generators(states)


def generator_states() -> dict[str, Any]:
    """By name. Inside a loop over micro-batches, the states that the loop will go back to."""
    return set_aside[0] if (set_aside := job.state(_SetAside)) else read_generators()


def set_generator_states(states: dict[str, Any]) -> None:
    """For a process that has no GPU, a GPU's state is left out."""
    if set_aside := job.state(_SetAside):
        set_aside[0].update(states)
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
