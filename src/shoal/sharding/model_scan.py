"""The model scan: checks a model and its optimizers, and describes each parameter in a spec."""

import itertools
from collections.abc import Container, Sequence

import torch
from torch import nn

from shoal._utils.formatting import describe_names
from shoal._utils.tensors import is_dense
from shoal.errors import ConfigError
from shoal.optim.wrapper import NATIVE_DTYPES, Group, Needs, OptimizerWrapper
from shoal.sharding.layout.blocks import ROOT_UNIT, find_blocks, find_outer_units
from shoal.sharding.layout.buckets import OUTSIDE_PREFIX, ParameterSpec, Role
from shoal.sharding.layout.slices import Slicing
from shoal.sharding.params.precision import choose_dtypes, untrainable_error
from shoal.sharding.params.quantized_weights import Quantizer
from shoal.system import devices


def name_parameters(
    model: nn.Module, wrappers: Sequence[OptimizerWrapper]
) -> dict[nn.Parameter, list[str]]:
    """The names of the model's parameters in order, then of the optimizers' other tensors."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    outside = dict.fromkeys(
        p for wrapper in wrappers for _, p in wrapper.parameters() if p not in names
    )
    return names | {tensor: [f"{OUTSIDE_PREFIX}{number}"] for number, tensor in enumerate(outside)}


def as_stored(
    model: nn.Module,
    wrappers: Sequence[OptimizerWrapper],
    specs: Sequence[ParameterSpec],
    quantize: str | None,
) -> dict[nn.Parameter, ParameterSpec]:
    """What an engine would shard, given the `specs` of a scan. The model stays as it is."""
    parameters = list(name_parameters(model, wrappers))
    packed = Quantizer(model, parameters, specs, quantize).packed_specs(specs)
    return dict(zip(parameters, packed, strict=True))


def scan_model(
    model: nn.Module, wrappers: Sequence[OptimizerWrapper], precision: str
) -> list[ParameterSpec]:
    """A spec for each of `name_parameters`, in that order. Raises if one cannot be sharded."""
    names = name_parameters(model, wrappers)
    for parameter, (name, *_) in names.items():
        _check_parameter(name, parameter)
    _check_overlaps(names)
    _check_modules(model)
    holders = _find_holders(wrappers, names)
    _check_up_to_date(names, holders)
    dtypes = choose_dtypes(model, precision)
    blocks = set(find_blocks(model))
    outer = find_outer_units(model, blocks)

    specs = []
    for parameter, aliases in names.items():
        units = {_unit_of(name, blocks) for name in aliases}
        unit, ends = min(units) if len(units) == 1 else ROOT_UNIT, None
        if units == {ROOT_UNIT} and parameter in outer:
            unit, ends = outer[parameter]
        shape, dtype = tuple(parameter.shape), dtypes.get(parameter, parameter.dtype)
        role, needs, state_bytes = Role.NO_OPTIMIZER, Needs.ELEMENTS, 0.0
        if parameter in holders and dtype in NATIVE_DTYPES:
            wrapper, group = holders[parameter]
            role = Role.TRAINED if parameter.requires_grad else Role.FROZEN
            needs, state_bytes = wrapper.needs, wrapper.state_bytes(group, dtype)
        elif parameter in holders:
            if parameter.requires_grad:
                raise untrainable_error(aliases[0], dtype)
            role = Role.UNTRAINABLE
        elif wrappers and dtype in NATIVE_DTYPES:  # `add_param_group` may add it later.
            role = Role.FROZEN
        memory_format = _memory_format(parameter, aliases[0])
        if memory_format != torch.contiguous_format and not parameter.is_contiguous():
            needs = Needs.WHOLE_SLICES if needs is Needs.ELEMENTS else needs
        specs.append(
            ParameterSpec(
                names=tuple(aliases),
                unit=unit,
                ends=ends,
                shape=shape,
                slicing=Slicing.whole(shape),
                dtype=dtype,
                role=role,
                needs=needs,
                state_bytes=state_bytes,
                memory_format=memory_format,
            )
        )
    return specs


def _memory_format(parameter: nn.Parameter, name: str) -> torch.memory_format:
    """The model's channels-last weights stay so. All else becomes contiguous."""
    form = {4: torch.channels_last, 5: torch.channels_last_3d}.get(parameter.ndim)
    if form and not name.startswith(OUTSIDE_PREFIX):
        like = torch.empty(parameter.shape, device="meta", memory_format=form)
        if parameter.stride() == like.stride():
            return form
    return torch.contiguous_format


def _unit_of(name: str, blocks: set[str]) -> str:
    ancestors = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
    return next((path for path in ancestors if path in blocks), ROOT_UNIT)


def _find_holders(
    wrappers: Sequence[OptimizerWrapper], names: dict[nn.Parameter, list[str]]
) -> dict[nn.Parameter, tuple[OptimizerWrapper, Group]]:
    holders = {}
    for wrapper in wrappers:
        for group, parameter in wrapper.parameters():
            if parameter in holders:
                raise ConfigError(
                    f"Parameter {names[parameter][0]!r} is in the optimizers twice, so it would "
                    "be updated twice. List it once."
                )
            holders[parameter] = (wrapper, group)
    return holders


def _check_up_to_date(names: dict[nn.Parameter, list[str]], held: Container[nn.Parameter]) -> None:
    """Detects a layer that was replaced after the optimizer was made."""
    outside = [tensor for tensor, (name, *_) in names.items() if name.startswith(OUTSIDE_PREFIX)]
    unheld = [name for p, (name, *_) in names.items() if p.requires_grad and p not in held]
    if outside and unheld:
        raise ConfigError(
            f"The optimizer holds a tensor of shape {tuple(outside[0].shape)} that is not a "
            f"parameter of the model, and lacks the model's {describe_names(unheld)}. Make the "
            "optimizer after the last change to the model, and freeze what it is not to train."
        )


def _check_parameter(name: str, parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise ConfigError(f"Parameter {name!r} has no shape yet. Run the model once first.")
    if type(parameter.data) is not torch.Tensor or parameter.layout != torch.strided:
        raise ConfigError(
            f"Parameter {name!r} is not a plain dense tensor. Give the Engine the model before "
            "any other library shards or quantises it."
        )
    if parameter.device.type not in ("cpu", "meta", devices.accelerator()):
        raise ConfigError(
            f"Parameter {name!r} is on {parameter.device}, which is not torch's accelerator. "
            "Leave the model on the CPU, and the Engine moves it."
        )


def _check_overlaps(names: dict[nn.Parameter, list[str]]) -> None:
    extents = sorted(
        (parameter.data_ptr(), parameter.nbytes, aliases[0])
        for parameter, aliases in names.items()
        if parameter.numel() and not parameter.is_meta and is_dense(parameter)
    )
    for (start, size, name), (next_start, _, next_name) in itertools.pairwise(extents):
        if next_start < start + size:
            raise ConfigError(
                f"{name!r} and {next_name!r} are two parameters over the same memory, and would "
                "be separated. Tie them as one parameter, as in `head.weight = embedding.weight`."
            )


def _check_modules(model: nn.Module) -> None:
    # `--adopt` replaces the class, and nothing else has this method.
    if any(hasattr(type(module), "register_comm_hook") for module in model.modules()):
        raise ConfigError("The Engine replaces DistributedDataParallel. Pass the bare model.")
