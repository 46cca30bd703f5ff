"""The states of the random number generators, as a checkpoint stores them."""

from typing import Any

import torch

from shoal.data.seeds import generator_states


def pack_generators() -> dict[str, Any]:
    """Stores Python's and NumPy's long lists of integers as tensors, to keep the manifest small."""
    states = dict(generator_states())
    for name in ("python", "numpy"):
        head, numbers, *rest = states[name]
        states[name] = [head, torch.tensor(list(map(int, numbers)), device="cpu"), *rest]
    return states


def unpack_generators(states: dict[str, Any]) -> dict[str, Any]:
    unpacked = dict(states)
    for name in {"python", "numpy"} & states.keys():
        head, numbers, *rest = states[name]
        unpacked[name] = head, tuple(numbers.tolist()), *rest
    return unpacked
