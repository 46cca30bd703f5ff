"""The errors for edits of a parameter that the engine cannot keep."""

from collections.abc import Iterable, Sequence

from torch import nn

from shoal._utils.formatting import describe_names
from shoal.errors import ShoalError
from shoal.sharding.layout.buckets import ParameterSpec

EDIT_ADVICE = (
    "Make the same edit on every rank, or make it inside `with engine.gathered(writable=True):`, "
    "which keeps rank 0's."
)


def undone_edit_error(names: Iterable[str]) -> ShoalError:
    return ShoalError(
        f"{describe_names(names)} changed outside the engine, but not alike on all ranks, and the "
        f"change has been undone. {EDIT_ADVICE}"
    )


def lost_edit_error(names: Iterable[str]) -> ShoalError:
    return ShoalError(
        f"{describe_names(names)} changed outside the engine, and the change has been undone. It "
        "cannot keep a cast, a move to another device, an edit of values that were read before the "
        "last step, or one through `.data` in a GPU's forward pass. Edit the parameter itself "
        "under no_grad, and cast it with Config(precision=...)."
    )


def sliced_edit_error(names: Iterable[str]) -> ShoalError:
    return ShoalError(
        f"{describe_names(names)} changed outside the engine, and the change has been undone, as "
        "this rank has only a slice. Edit it inside `with engine.gathered(writable=True):`."
    )


def resized_error(names: Iterable[str]) -> ShoalError:
    return ShoalError(
        f"The shape of {describe_names(names)} changed after the Engine was made. Resize the model "
        "first, or close() the engine, resize it, and make a new optimizer and Engine."
    )


def check_shapes(parameters: Sequence[nn.Parameter], specs: Sequence[ParameterSpec]) -> None:
    for parameter, spec in zip(parameters, specs, strict=True):
        dtypes = spec.dtype, spec.precise_dtype
        if parameter.shape != spec.shape or parameter.dtype not in dtypes:
            raise ShoalError(
                f"Parameter {spec.name!r} changed its shape or dtype, so the edits were dropped. "
                "Close the engine, change the model, and make a new engine."
            )
