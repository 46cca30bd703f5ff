"""`PipelineModule`, which has the layers of all stages, and values for this rank's."""

import bisect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal._utils.formatting import describe_names
from shoal._validation import require_integer
from shoal.compat.deepspeed import checkpointing, comm
from shoal.compat.deepspeed._meta import build_on_meta
from shoal.compat.deepspeed.runtime import utils
from shoal.compat.deepspeed.runtime.pipe.topology import (
    PipeDataParallelTopology,
    PipelineParallelGrid,
    ProcessTopology,
)
from shoal.errors import ConfigError, ShoalError
from shoal.sharding.layout.blocks import Chain

Layer = Callable[[Any], Any]


class PipelineError(ShoalError):
    pass


class LayerSpec:
    """A layer that only its own stage builds with values."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigError(f"A LayerSpec takes a subclass of torch.nn.Module, not {typename!r}.")
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self, log: bool = False) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """All with one key are one module. `forward_fn(module, inputs)` may replace its call."""

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn
        is_one = isinstance(tied_weight_attr, str)
        self.tied_weight_attr = [tied_weight_attr] if is_one else list(tied_weight_attr)


class PipelineModule(Chain):
    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = checkpointing.checkpoint,
        checkpointable_layers: Sequence[str] | None = None,
        dynamic_shape: bool = False,
    ) -> None:
        """All ranks call it. Shapes may always change, whatever `dynamic_shape` says."""
        super().__init__()
        self._grid = grid = PipelineParallelGrid(topology or _default_topology(num_stages))
        self.num_stages, self.stage_id = grid.pipe_parallel_size, grid.stage_id
        self.global_rank, self.world_size = grid.global_rank, grid.world_size
        self.loss_fn, self.micro_offset = loss_fn, 0
        self.seed_layers, self.seed_fn, self.base_seed = seed_layers, seed_fn, base_seed
        self.set_checkpoint_interval(activation_checkpoint_interval)
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self._layer_specs = specs = list(layers)
        _check_layers(specs, self.num_stages)
        self.parts = self._partition(partition_method)
        self._local_start, self._local_stop = self.parts[self.stage_id : self.stage_id + 2]
        self.tied_modules = nn.ModuleDict()
        self._stages = nn.ModuleList(self._build_stages())
        self.forward_funcs = self.stage_modules()[self.stage_id].layers
        self._check_ties()
        is_overridden = type(self).forward is not PipelineModule.forward
        if is_overridden and self.num_stages > 1 and self.global_rank == 0:
            warnings.warn(
                f"Shoal calls {type(self).__name__}.forward once, around all stages, and DeepSpeed "
                "calls it around each. Move what it does into a layer for the same result in both.",
                stacklevel=2,
            )

    def stage_modules(self) -> list[Any]:
        return list(self._stages)

    def forward(self, forward_input: Any) -> Any:
        self.micro_offset += 1
        hidden = _Input(forward_input)
        for stage in self._stages:
            hidden = stage(hidden)
        return hidden

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for layer in self.forward_funcs:
            if isinstance(layer, nn.Module):
                layer.compile(*args, **kwargs)

    def get_additional_losses(self) -> dict[str, Any] | None:
        """A subclass may return the last micro-batch's by name, to be averaged and reported."""
        return None

    def set_checkpoint_interval(self, interval: int) -> None:
        require_integer("activation_checkpoint_interval", interval, least=0)
        self.activation_checkpoint_interval = interval

    def tied_prefixes(self) -> dict[str, str | None]:
        """DeepSpeed saves a tied layer under its number, unless it has a `forward_fn`."""
        prefixes: dict[str, str | None] = {}
        for number, spec in enumerate(self._layer_specs):
            if isinstance(spec, TiedLayerSpec) and not spec.forward_fn:
                name = f"tied_modules.{spec.key}"
                prefixes[str(number)] = None if name in prefixes.values() else name
        return prefixes

    def partitions(self) -> list[int]:
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        return bisect.bisect_right(self.parts, range(self.parts[-1])[layer_idx]) - 1

    def num_pipeline_stages(self) -> int:
        return self.num_stages

    def topology(self) -> ProcessTopology:
        return self._grid.topology()

    def mpu(self) -> PipelineParallelGrid:
        return self._grid

    def _partition(self, method: str) -> list[int]:
        kind, _, pattern = method.partition(":")
        if kind.lower() == "uniform":
            return utils.partition_uniform(len(self._layer_specs), self.num_stages)
        if kind.lower() == "parameters":
            weights = list(map(self._count_parameters, self._layer_specs))
        elif kind.lower() == "type":
            weights = _match_types(self._layer_specs, pattern)
        else:
            raise ConfigError(
                f'partition_method must be "parameters", "uniform" or "type:regex", not {method!r}.'
            )
        return utils.partition_balanced(weights, self.num_stages)

    def _count_parameters(self, layer: Any) -> int:
        if isinstance(layer, LayerSpec):
            # DeepSpeed's count draws random numbers, on which unseeded layers' weights depend.
            layer = _build_on_meta(layer) if self.seed_layers else layer.build()
        parameters = layer.parameters() if isinstance(layer, nn.Module) else ()
        return sum(each.numel() for each in parameters if each.requires_grad)

    def _build_stages(self) -> Iterator["_Stage"]:
        specs, built = self._layer_specs, dict[object, nn.Module]()  # By key or number.
        keys = [s.key if isinstance(s, TiedLayerSpec) else n for n, s in enumerate(specs)]
        for number in range(self._local_start, self._local_stop):
            self._seed(self.base_seed + number)
            if isinstance(specs[number], LayerSpec) and keys[number] not in built:
                built[keys[number]] = specs[number].build()
        layers, owners = [], []
        for number, (key, spec) in enumerate(zip(keys, specs, strict=True)):
            if isinstance(spec, LayerSpec) and key not in built:
                built[key] = _build_on_meta(spec)
            owners.append(owner := built.get(key, spec))
            forward_fn = spec.forward_fn if isinstance(spec, TiedLayerSpec) else None
            layers.append(partial(forward_fn, owner) if forward_fn else owner)
            if isinstance(spec, TiedLayerSpec):
                self.tied_modules[spec.key] = owner
            elif isinstance(owner, nn.Module):
                self.add_module(str(number), owner)
        for start, stop in pairwise(self.parts):
            run = partial(self._run_stage, start)
            yield _Stage(run, layers[start:stop], owners[start:stop])

    def _check_ties(self) -> None:
        tied = [(n, s) for n, s in enumerate(self._layer_specs) if isinstance(s, TiedLayerSpec)]
        for key, module in self.tied_modules.items():
            places = [(self.stage_owner(number), spec) for number, spec in tied if spec.key == key]
            if places[0][0] == places[-1][0]:
                continue
            named, listed = (
                dict(module.named_parameters(remove_duplicate=False)),
                places[0][1].tied_weight_attr,
            )
            if unknown := [name for name in listed if name not in named]:
                raise ConfigError(
                    f"The tied_weight_attr of {key!r} has {unknown[0]!r}, and the parameters of "
                    f"its {type(module).__name__} are {describe_names(list(named))}."
                )
            others = [name for name, p in named.items() if p.requires_grad and name not in listed]
            if others and self.global_rank == 0:
                warnings.warn(
                    f"Shoal ties all of {key!r}, as DeepSpeed does with one stage. With more, it "
                    f"trains a copy of {describe_names(others)} on each. Add that to "
                    "tied_weight_attr for the same result in both.",
                    stacklevel=3,
                )

    def _run_stage(self, first: int, layers: list[Layer], hidden: Any) -> Any:
        base = self.base_seed * (self.micro_offset + 1) + first

        def run(numbers: range, *inputs: Any) -> Any:
            values = inputs[0] if len(inputs) == 1 else inputs
            for number in numbers:
                self._seed(base + number)
                values = layers[number](values)
            return values

        every, interval = range(len(layers)), self.activation_checkpoint_interval
        if not interval:
            return run(every, hidden)
        for numbers in (every[start : start + interval] for start in every[::interval]):
            inputs, call = hidden if isinstance(hidden, tuple) else (hidden,), partial(run, numbers)
            funcs = [layers[number] for number in numbers]
            is_checkpointed = torch.is_grad_enabled() and self._is_checkpointable(funcs)
            hidden = (
                self.activation_checkpoint_func(call, *inputs) if is_checkpointed else call(*inputs)
            )
        return hidden

    def _is_checkpointable(self, funcs: list[Layer]) -> bool:
        if self.checkpointable_layers is not None:
            return all(type(each).__name__ in self.checkpointable_layers for each in funcs)
        return any(True for f in funcs if isinstance(f, nn.Module) for _ in f.parameters())

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or utils.set_random_seed)(seed)


class _Input:
    """Only the first stage has the input, so the pipeline must not refer later ones to it."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Stage(nn.Module):
    """Its layers are not its children, as they must have only DeepSpeed's names."""

    def __init__(self, run: Callable[..., Any], layers: list[Layer], owners: list[Any]) -> None:
        super().__init__()
        self._run, self.layers = run, layers
        self._owners = [each for each in owners if isinstance(each, nn.Module)]

    def modules(self, remove_duplicate: bool = True) -> Iterator[nn.Module]:
        yield self
        yield from dict.fromkeys(inner for owner in self._owners for inner in owner.modules())

    def forward(self, hidden: Any) -> Any:
        return self._run(self.layers, hidden.value if isinstance(hidden, _Input) else hidden)


def _default_topology(stages: int | None) -> ProcessTopology:
    if stages is None:
        raise ConfigError("A PipelineModule needs num_stages or a topology.")
    require_integer("num_stages", stages, least=1)
    comm.init_distributed()
    replicas, rest = divmod(ranks := dist.get_world_size(), stages)
    if rest:
        raise ConfigError(f"num_stages is {stages}, which does not divide the {ranks} ranks.")
    return PipeDataParallelTopology(stages, replicas)


def _check_layers(layers: list[Any], stages: int) -> None:
    if len(layers) < stages:
        raise ConfigError(
            f"{len(layers)} layers are too few for {stages} stages. Use fewer stages."
        )
    for number, layer in enumerate(layers):
        if isinstance(layer, PipelineModule | type) or not (
            callable(layer) or isinstance(layer, LayerSpec)
        ):
            raise ConfigError(
                f"Layer {number} is a {type(layer).__name__}. Give a LayerSpec, a function, or a "
                "module that is not itself a PipelineModule."
            )


def _match_types(layers: list[Any], pattern: str) -> list[int]:
    kinds = (each.typename if isinstance(each, LayerSpec) else each for each in layers)
    names = [getattr(kind, "__name__", type(kind).__name__) for kind in kinds]
    try:
        matches = [int(bool(re.search(pattern, name, re.IGNORECASE))) for name in names]
    except re.error as error:
        raise ConfigError(f"partition_method has an invalid regex: {error}.") from None
    if not any(matches):
        known = describe_names(list(dict.fromkeys(names)))
        raise ConfigError(f"partition_method's {pattern!r} matches none of the types {known}.")
    return matches


def _build_on_meta(spec: LayerSpec) -> nn.Module:
    return build_on_meta(spec.build, [*spec.module_args, *spec.module_kwargs.values()])
