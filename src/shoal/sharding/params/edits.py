"""The errors for edits of a parameter that the engine cannot keep."""

from collections.abc import Iterable, Sequence

from torch import nn

from shoal._utils.formatting import describe_names
from shoal.errors import ShoalError
from shoal.sharding.layout.buckets import ParameterSpec

EDIT_ADVICE = (
    "Edit weights inside `with engine.gathered(writable=True):`, and cast them with "
    "Config(precision=...)."
)


def undone_edit_error(names: Iterable[str]) -> ShoalError:
    return ShoalError(
        f"{describe_names(names)} changed outside the engine, and the change has been undone. "
        + EDIT_ADVICE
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
