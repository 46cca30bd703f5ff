"""Seeds the global generators by position in the run, so that draws do not depend on the rank."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shoal.job import job
from shoal.system import devices


class _SavedStates(list[dict[str, Any]]):
    """The generator states at the start of each running loop over micro-batches."""


def derive_seed(*parts: object) -> int:
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_generators(seed: int) -> None:
    """Seeds torch, and also `random` and NumPy, which augmentations often use."""
    for generator in devices.generators():
        generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % (1 << 32))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the generators for the block, and restores their states afterwards."""
    states = read_generators()
    seed_generators(seed)
    try:
        yield
    finally:
        write_generators(states)


@contextmanager
def preserving_generators() -> Iterator[None]:
    """Restores the states when the last open block ends, as zipped loops do not nest properly."""
    (saved := job.state(_SavedStates)).append(generator_states())
    try:
        yield
    finally:
        states = saved.pop()
        if not saved:
            write_generators(states)


def generator_states() -> dict[str, Any]:
    """The states by name. Inside a loop over micro-batches, those that it will restore."""
    return saved[0] if (saved := job.state(_SavedStates)) else read_generators()


def set_generator_states(states: dict[str, Any]) -> None:
    """The inverse of `generator_states`. The state of another type of device is ignored."""
    if saved := job.state(_SavedStates):
        saved[0].update(states)
    else:
        write_generators(states)


def read_generators() -> dict[str, Any]:
    by_device = {each.device.type: each.get_state() for each in devices.generators()}
    return by_device | {"python": random.getstate(), "numpy": np.random.get_state()}


def write_generators(states: dict[str, Any]) -> None:
    for generator in devices.generators():
        if generator.device.type in states:
            generator.set_state(states[generator.device.type])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
