"""Checks that the ranks which hold parts of one model are given the same inputs."""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from shoal._utils.torch_internals import ORDERED_EFFECT
from shoal.comm.mesh import Axis, find_axis
from shoal.errors import MismatchError

_SAMPLE = 4096  # About how many elements of each input the ranks compare.


def require_same_inputs(inputs: Sequence[object], replica: Axis) -> None:
    tensors = _comparable(inputs)
    if torch.compiler.is_compiling():
        _compare_op(tensors, replica.name)
    else:
        _compare(tensors, replica.name)


def digest_inputs(inputs: Sequence[object]) -> int:
    digest = xxhash.xxh3_64()
    for tensor in _comparable(inputs):
        sample = tensor.flatten()[:: tensor.numel() // _SAMPLE | 1]
        digest.update(sample.cpu().double().contiguous().numpy().tobytes())
    return digest.intdigest()


def different_inputs_error() -> MismatchError:
    return MismatchError(
        "The ranks that hold parts of one model were given different inputs. Use "
        'engine.batches and engine.generate, or shard the data by engine.mesh["data"].'
    )


def _comparable(inputs: Sequence[object]) -> list[Tensor]:
    """An input that requires a gradient was computed, and so may differ by rounding."""
    return [x for x in inputs if isinstance(x, Tensor) and x.ndim and not x.requires_grad]


def _compare(tensors: list[Tensor], replica: str) -> None:
    if len(set(find_axis(replica).all_gather(digest_inputs(tensors)))) > 1:
        raise different_inputs_error()


_compare_op = torch.library.custom_op("shoal::require_same_inputs", _compare, mutates_args=())
_compare_op.register_fake(lambda tensors, replica: None)
_compare_op.register_effect(ORDERED_EFFECT)
