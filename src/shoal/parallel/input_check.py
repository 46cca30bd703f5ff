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
    # An input that requires a gradient was computed, and so may differ by rounding.
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.ndim and not x.requires_grad]
    if torch.compiler.is_compiling():
        _compare_op(tensors, replica.name)
    else:
        _compare(tensors, replica.name)


def _compare(tensors: list[Tensor], replica: str) -> None:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        sample = tensor.flatten()[:: tensor.numel() // _SAMPLE | 1]
        digest.update(sample.cpu().double().contiguous().numpy().tobytes())
    if len(set(find_axis(replica).all_gather(digest.intdigest()))) > 1:
        raise MismatchError(
            "The ranks that hold parts of one model were given different inputs. Use "
            'engine.batches and engine.generate, or shard the data by engine.mesh["data"].'
        )


_compare_op = torch.library.custom_op("shoal::require_same_inputs", _compare, mutates_args=())
_compare_op.register_fake(lambda tensors, replica: None)
_compare_op.register_effect(ORDERED_EFFECT)
