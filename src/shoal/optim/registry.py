"""The tables of the optimizers that Shoal knows. Register a new one by adding a row."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import optim

from shoal._utils.torch_internals import TRACKED_STEP
from shoal.errors import ConfigError
from shoal.optim import algorithms, one_bit
from shoal.optim.fused import AdamWrapper, SgdWrapper
from shoal.optim.wrapper import Needs, Traits

OPTIMIZERS = {
    optim.Adam: Traits(Needs.ELEMENTS, fused=AdamWrapper),
    optim.AdamW: Traits(Needs.ELEMENTS, fused=AdamWrapper),
    optim.SGD: Traits(Needs.ELEMENTS, fused=SgdWrapper),
    algorithms.Adam: Traits(Needs.ELEMENTS, fused=AdamWrapper),
    optim.ASGD: Traits(Needs.WHOLE_SLICES, state_arrays=1),
    optim.Adadelta: Traits(Needs.WHOLE_SLICES, state_arrays=2),
    optim.Adafactor: Traits(Needs.WHOLE_PARAMETERS),
    optim.Adagrad: Traits(Needs.WHOLE_SLICES, state_arrays=1),
    optim.Adamax: Traits(Needs.WHOLE_SLICES, state_arrays=2),
    optim.Muon: Traits(Needs.WHOLE_PARAMETERS, state_arrays=1),
    optim.NAdam: Traits(Needs.WHOLE_SLICES, state_arrays=2),
    optim.RAdam: Traits(Needs.WHOLE_SLICES, state_arrays=2),
    optim.RMSprop: Traits(Needs.WHOLE_SLICES, state_arrays=1),
    optim.Rprop: Traits(Needs.WHOLE_SLICES, state_arrays=2),
    algorithms.Lamb: Traits(Needs.WHOLE_PARAMETERS, state_arrays=2),
    algorithms.Lion: Traits(Needs.WHOLE_SLICES, state_arrays=1),
    one_bit.OneBitAdam: Traits(Needs.WHOLE_PARAMETERS, state_arrays=3),  # One is its errors.
    one_bit.OneBitLamb: Traits(Needs.WHOLE_PARAMETERS, state_arrays=4),
    algorithms.MuonWithAdam: Traits(Needs.WHOLE_PARAMETERS, state_arrays=2),
}
# Those of other packages that update each parameter by itself, by the class that defines `step`.
# Many have options, such as timm's `caution`, under which they are not elementwise.
PER_PARAMETER = {
    "bitsandbytes": "Optimizer8bit PytorchLARS",
    "schedulefree": "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
    "timm": """AdaBelief AdafactorBigVision AdamP AdamWLegacy Adan Adopt LaProp Lars Lion MADGRAD
        Mars Muon NAdamLegacy NAdamW NvNovoGrad RAdamLegacy RMSpropTF SGDP SGDW""",
    "torchao": "_AdamBase",
    "transformers": "Adafactor",
}
REFUSED = {
    optim.LBFGS: "it evaluates the loss again inside its step. Use another optimizer",
    optim.SparseAdam: "gradients are summed densely. Use Adam, which takes sparse ones here",
}
ATTRIBUTE = "shoal_sharding"  # By which an optimizer, or its class, says what it needs.
_DECLARED = {"per_element": Needs.WHOLE_SLICES, "per_parameter": Needs.WHOLE_PARAMETERS}


def traits_of(optimizer: optim.Optimizer) -> Traits:
    """Any `step` that is not known may use statistics across parameters."""
    kind = vars(type(optimizer)).get("steps_like", type(optimizer))
    if (declared := getattr(optimizer, ATTRIBUTE, None)) not in (None, *_DECLARED):
        raise ConfigError(
            f"{ATTRIBUTE} must be 'per_element' or 'per_parameter', not {declared!r}."
        )
    for base in kind.__mro__ if not own_step(optimizer) else ():
        if inspect.unwrap(getattr(base, "step", print)) is not inspect.unwrap(kind.step):
            continue
        if base in OPTIMIZERS and not _overrides_helpers(kind, base):
            return OPTIMIZERS[base]
        if base.__name__ in PER_PARAMETER.get(base.__module__.partition(".")[0], "").split():
            declared = declared or "per_parameter"
    return Traits(_DECLARED[declared] if declared else Needs.EVERYTHING)


def own_step(optimizer: optim.Optimizer) -> Callable[[], Any] | None:
    """A `step` that the script has put on the instance. A scheduler's only notes the call."""
    step = vars(optimizer).get("step")
    return None if hasattr(step, TRACKED_STEP) else step


def _overrides_helpers(kind: type, base: type) -> bool:
    private = (name for name in dir(base) if name.startswith("_") and not name.endswith("__"))
    helpers = {name for name in private if inspect.isroutine(getattr(base, name))}
    return any(helpers & vars(each).keys() for each in kind.__mro__[: kind.__mro__.index(base)])
