"""The table of the optimizers that Shoal knows. Register a new one by adding a row."""

from torch import optim

from shoal.optim import algorithms
from shoal.optim.fused import AdamWrapper, SgdWrapper
from shoal.optim.wrapper import Needs, Traits

OPTIMIZERS = {
    optim.Adam: Traits(Needs.ELEMENTS, is_elementwise=True, fused=AdamWrapper),
    optim.AdamW: Traits(Needs.ELEMENTS, is_elementwise=True, fused=AdamWrapper),
    optim.SGD: Traits(Needs.ELEMENTS, is_elementwise=True, fused=SgdWrapper),
    algorithms.Adam: Traits(Needs.ELEMENTS, is_elementwise=True, fused=AdamWrapper),
    optim.ASGD: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=1),
    optim.Adadelta: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=2),
    optim.Adafactor: Traits(Needs.WHOLE_PARAMETERS),
    optim.Adagrad: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=1),
    optim.Adamax: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=2),
    optim.Muon: Traits(Needs.WHOLE_PARAMETERS, state_arrays=1),
    optim.NAdam: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=2),
    optim.RAdam: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=2),
    optim.RMSprop: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=1),
    optim.Rprop: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=2),
    algorithms.Lamb: Traits(Needs.WHOLE_PARAMETERS, state_arrays=2),
    algorithms.Lion: Traits(Needs.WHOLE_PARAMETERS, is_elementwise=True, state_arrays=1),
    algorithms.MuonWithAdam: Traits(Needs.WHOLE_PARAMETERS, state_arrays=2),
}
REFUSED = {
    optim.LBFGS: "it evaluates the loss again inside its step. Use another optimizer",
    optim.SparseAdam: "gradients are summed densely. Use Adam, which takes sparse ones here",
}


def traits_of(optimizer: optim.Optimizer) -> Traits:
    # A subclass may override `step`, so it gets its base's row only if it declares `steps_like`.
    kind = vars(type(optimizer)).get("steps_like", type(optimizer))
    if kind in OPTIMIZERS:
        return OPTIMIZERS[kind]
    # Another library's class with a known name, such as its Lion, runs on rank 0 like any unknown
    # one. It takes only `is_elementwise` and `state_arrays` from its namesake.
    named = (row for known, row in OPTIMIZERS.items() if known.__name__ == kind.__name__)
    return next(named, Traits(Needs.EVERYTHING))._replace(needs=Needs.EVERYTHING, fused=None)
