"""What each rank has of a model, and does with a sample, under each kind of parallelism.

Whether a model can be split, and where, is asked of the engine's own code.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn

from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.diagnostics.planner.candidate import Candidate, Workload
from shoal.diagnostics.planner.dry_run import BlockCost, DryRun, Work
from shoal.errors import ConfigError, describe_error
from shoal.hf.models import find_pretrained
from shoal.optim.optimizers import Optimizers
from shoal.parallel.experts import parallelise_experts
from shoal.parallel.model_patch import ModelPatch
from shoal.parallel.pipeline.balance import estimate_cost
from shoal.parallel.pipeline.stages import plan_stages
from shoal.parallel.sequence import split_sequences
from shoal.parallel.tensor import parallelise_layers
from shoal.sharding.layout.blocks import find_blocks
from shoal.sharding.layout.buckets import ParameterSpec, Role
from shoal.sharding.model_scan import as_stored, scan_model
from shoal.sharding.partitioned.stage_plan import merge_specs

_Shares = dict[nn.Parameter, float]  # Of the sliced parameters, on the rank that has the most.


class Bytes(NamedTuple):
    weights: float = 0
    gradients: float = 0  # As they are summed.


@dataclass(frozen=True)
class Head:
    classes: int
    hidden: int
    size: Bytes
    share: float  # Of its product, that a tensor-parallel rank computes.
    is_fused: bool  # With the loss.


@dataclass(frozen=True, eq=False)
class Part:
    """A rank's part of the model. Its work and activations are for one sample, in its blocks."""

    rank: int  # In the pipeline.
    copies: int  # The ranks of the pipeline that have the like.
    specs: tuple[ParameterSpec, ...]  # Merged.
    size: Bytes
    unit: Bytes  # Its largest block.
    outer: Bytes  # All outside the blocks.
    table: Bytes  # The largest of those.
    tied: float  # The gradients that another rank of the pipeline has too.
    head: Head | None
    blocks: int
    forward: Work  # Its attention is for all keys.
    backward: Work
    deferrable: float  # The FLOPs of its linear layers' gradients, which zero-bubble puts off.
    saved: float
    inputs: float  # What activation checkpointing keeps.
    largest_saved: float  # By one block.
    temporary: float
    output: float  # Of a block.
    regions: int  # Tensor parallelism's.
    heads: float  # What sequence parallelism exchanges in a pass.
    routed: float  # The same for expert parallelism.


class Model:
    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        precision: str,
        workload: Workload,
        on_gpu: bool,
        *,
        is_rough: bool = False,
        quantize: str | None = None,
        optimizer_state: str = "fp32",
    ) -> None:
        """`module` may be on `meta`. If `is_rough`, its sizes take the place of a dry run."""
        wrappers = Optimizers(optimizer, None, optimizer_state).wrappers
        specs = scan_model(module, wrappers, precision)
        self._specs = as_stored(module, wrappers, specs, quantize)
        self._module, self._on_gpu, self.workload = module, on_gpu, workload
        self._pretrained = cast(Any, (find_pretrained(module) or ("", module))[1])
        self._config = self._pretrained.config.get_text_config()
        self._blocks, firsts = list(find_blocks(module).values()), dict[object, nn.Module]()
        self._kinds = {each: firsts.setdefault(_kind_of(each), each) for each in self._blocks}
        inside = {p for block in self._blocks for p in block.parameters()}
        self._outer = [p for p in self._specs if p not in inside]
        self.parameters = sum(spec.size for spec in specs)
        self.itemsize = max(specs, key=lambda spec: spec.size).dtype.itemsize
        self.has_adapters = hasattr(module, "peft_config")
        self.can_recompute = bool(self._pretrained.supports_gradient_checkpointing)
        self.why_rough = "no dry run was asked for" if is_rough else ""
        self.accepts, self._parts = cache(self._accepts), cache(self._make_parts)
        self._shares, self._cut = cache(self._find_shares), cache(self._find_cut)
        self._cost, self._block = cache(self._count), cache(self._slice_block)

    def parts(self, layout: Candidate) -> list[Part]:
        """One for each set of a pipeline's ranks that have the same."""
        return self._parts(*layout[:4], layout.stages_per_rank)

    def check(self, config: Config) -> None:
        """Raises the engine's error if the model cannot be split so."""
        self._shares("tensor", config.tensor_parallel)
        self._shares("expert", config.expert_parallel)
        self._cut(config.pipeline_parallel, config.pipeline_stages)
        if (degree := config.sequence_parallel) > 1:
            axis = Mesh(Config(sequence_parallel=degree), 0, degree).sequence
            split_sequences(ModelPatch(self._shortened), axis, config.tensor_parallel)

    def _accepts(self, **settings: Any) -> bool:
        try:
            self.check(Config(**settings))
        except ConfigError:
            return False
        return True

    @cached_property
    def _shortened(self) -> nn.Module:
        """With two blocks of each kind, it is split as the model is, and far sooner."""
        memo: dict[int, Any] = {id(each): each for each in (*self._specs, *self._blocks)}
        for module in self._module.modules():
            if type(module) is nn.ModuleList and all(each in self._kinds for each in module):
                kinds = [self._kinds[each] for each in module]
                kept = (b for at, b in enumerate(module) if kinds[:at].count(kinds[at]) < 2)
                memo[id(module)] = nn.ModuleList(kept)
        return copy.deepcopy(self._module, memo)

    def _find_shares(self, axis: str, degree: int) -> _Shares:
        if degree == 1:
            return {}
        settings: dict[str, Any] = {f"{axis}_parallel": degree}
        patch, mesh = ModelPatch(self._shortened), Mesh(Config(**settings), 0, degree)
        if axis == "tensor":
            parallelise_layers(patch, None, mesh.tensor)
        parallelise_experts(patch, mesh, torch.device("meta"))
        return {
            parameter: sum(map(len, ranges[0])) / parameter.shape[dim]
            for parameter, spec in patch.slice_specs.items()
            for dim, ranges in spec.by_axis.values()
        }

    def _find_cut(self, ranks: int, stages: int) -> list["_Stage"]:
        if ranks == 1:
            return [_Stage(0, 1, Counter(self._kinds.values()), self._outer, [], True)]
        schedule: Any = "1f1b" if stages == ranks else "interleaved"
        cut = plan_stages(self._module, Config(pipeline_parallel=ranks, pipeline_schedule=schedule))
        holders, found = cut.find_holders(), dict[object, _Stage]()
        for rank in range(ranks):
            kinds = Counter(
                self._kinds[b] for b, stage in cut.blocks.items() if stage % ranks == rank
            )
            outer = [p for p in self._outer if rank in holders.get(p, ())]
            tied = [p for p in outer if len(holders[p]) > 1]
            key = frozenset(kinds.items()), frozenset(outer), rank == ranks - 1
            first = found.get(key, _Stage(rank, 0, kinds, outer, tied, rank == ranks - 1))
            found[key] = first._replace(copies=first.copies + 1)
        return list(found.values())

    def _make_parts(
        self, tensor: int, sequence: int, expert: int, pipeline: int, stages: int
    ) -> list[Part]:
        cut = self._cut(pipeline, pipeline * stages)
        return [self._make_part(stage, tensor, sequence, expert) for stage in cut]

    def _make_part(self, stage: "_Stage", tensor: int, sequence: int, expert: int) -> Part:
        blocks = [(self._block(k, tensor, sequence, expert), n) for k, n in stage.kinds.items()]

        def total(measure: Callable[[_Block], Any]) -> Any:
            return sum(count * np.array(measure(block), float) for block, count in blocks)

        def most(measure: Callable[[_Block], Any]) -> Any:
            return max((measure(block) for block, _ in blocks), default=0)

        outer = self._slice(stage.outer, tensor, expert)
        inner = [(spec, count * spec.size) for block, count in blocks for spec in block.specs]
        specs = merge_specs([*inner, *((spec, spec.size) for spec in outer)])
        tables = (_count_bytes(self._slice([p], tensor, expert)) for p in stage.outer)
        return Part(
            rank=stage.rank,
            copies=stage.copies,
            specs=specs,
            size=_count_bytes(specs),
            unit=most(lambda block: _count_bytes(block.specs)) or Bytes(),
            outer=_count_bytes(outer),
            table=max(tables, default=Bytes()),
            tied=_count_bytes(self._slice(stage.tied, tensor, expert)).gradients,
            head=self._find_head(tensor) if stage.is_last else None,
            blocks=stage.kinds.total(),
            forward=Work(*(np.zeros(4) + total(lambda block: block.cost.forward)).tolist()),
            backward=Work(*(np.zeros(4) + total(lambda block: block.cost.backward)).tolist()),
            deferrable=float(total(lambda block: block.deferrable)),
            saved=float(total(lambda block: block.cost.saved)),
            inputs=float(total(lambda block: block.cost.output)),
            largest_saved=most(lambda block: block.cost.saved),
            temporary=most(lambda block: block.cost.largest),
            output=most(lambda block: block.cost.output),
            regions=int(total(lambda block: block.regions)),
            heads=float(total(lambda block: block.cost.heads)),
            routed=float(total(lambda block: block.routed)),
        )

    def _slice(
        self, parameters: Iterable[nn.Parameter], tensor: int, expert: int
    ) -> tuple[ParameterSpec, ...]:
        by_tensor, by_expert = self._shares("tensor", tensor), self._shares("expert", expert)
        sizes = (
            (self._specs[p], round(p.numel() * by_tensor.get(p, 1) * by_expert.get(p, 1)))
            for p in parameters
        )
        return merge_specs(sizes, lambda spec: self._parameter[spec.name] in by_expert)

    @cached_property
    def _parameter(self) -> dict[str, nn.Parameter]:
        return {spec.name: parameter for parameter, spec in self._specs.items()}

    def _slice_block(self, kind: nn.Module, tensor: int, sequence: int, expert: int) -> "_Block":
        by_tensor, by_expert = self._shares("tensor", tensor), self._shares("expert", expert)
        modules = {name: each for name, each in kind.named_modules() if name}
        # The layers that have slices, and the attention or MLP around each.
        layers = {n for n, m in modules.items() if any(p in by_tensor for p in m.parameters(False))}
        owners = {name.split(".")[0] for name in layers}
        experts = {
            n for n, m in modules.items() if any(p in by_expert for p in m.parameters(False))
        }
        cost = self._cost(kind, frozenset(layers | owners | experts))

        sizes = [
            (estimate_cost(m, self._config, True), m) for m in kind.modules() if not [*m.children()]
        ]
        shares = [
            (size, min(by_tensor.get(p, 1) for p in m.parameters())) for size, m in sizes if size
        ]
        share = (
            sum(size * own for size, own in shares) / (sum(size for size, _ in shares) or 1) or 1
        )
        heads = max((by_tensor[p] for p in kind.parameters() if p in by_tensor), default=1)
        chosen = sum(
            modules[name].num_experts
            * estimate_cost(modules[name], self._config, False)
            / estimate_cost(modules[name], None, False)
            for name in experts
            if hasattr(modules[name], "num_experts")  # And not an adapter of theirs.
        )
        keys, saved = self._count_keys(kind), cost.saved - cost.saved_inside * (1 - share)
        if sequence > 1:  # Attention keeps its result, and the next layer what came back of it.
            saved += cost.attended * heads

        def divide(work: Work) -> Work:
            moved = work.moved * saved / (cost.saved or 1)
            attention = work.attention * keys * heads
            return Work(
                work.products * share / sequence,
                attention / sequence,
                moved / sequence,
                work.operators,
            )

        own = BlockCost(
            divide(cost.forward),
            divide(cost.backward),
            saved=saved / sequence,
            largest=max(cost.largest * share, cost.output) / sequence,
            output=cost.output / sequence,
            heads=cost.heads * heads / sequence,
        )
        specs = self._slice(kind.parameters(), tensor, expert)
        matrices = (p for p in kind.parameters() if p.requires_grad and p.ndim == 2)
        trained = sum(p.numel() * by_tensor.get(p, 1) for p in matrices)
        deferrable = 2 * trained * self.workload.length / sequence
        return _Block(specs, own, len(owners), 2 * chosen * own.output, deferrable)

    def _count_keys(self, block: nn.Module) -> float:
        """The mean number that a query sees."""
        length = self.workload.context or self.workload.length
        if not any(vars(each).get("is_causal") for each in block.modules()):
            return length
        window = getattr(self._config, "sliding_window", None)
        for each in block.modules():
            window = vars(each).get("sliding_window", window)
        window = min(window or length, length)
        return float(window * (1 - window / (2 * length)))

    def _find_head(self, tensor: int) -> Head | None:
        layer = self._pretrained.get_output_embeddings()
        if not isinstance(layer, nn.Linear):
            return None
        is_fused = tensor == 1 and not self.workload.reads_logits
        return Head(
            classes=layer.out_features,
            hidden=layer.in_features,
            size=_count_bytes(self._slice([layer.weight], tensor, 1)),  # type: ignore[list-item]
            share=self._shares("tensor", tensor).get(layer.weight, 1),  # type: ignore[call-overload]
            is_fused=is_fused and bool(self._dry_run and self._dry_run.has_fused_head),
        )

    @cached_property
    def _dry_run(self) -> DryRun | None:
        dtypes = {parameter: spec.dtype for parameter, spec in self._specs.items()}
        arguments = self._module, self._kinds, dtypes, self.workload.length, self._on_gpu
        return self._attempt(lambda: DryRun(*arguments))  # type: ignore[no-any-return]

    def _count(self, kind: nn.Module, wrapped: frozenset[str]) -> BlockCost:
        run = self._dry_run
        return self._attempt(lambda: run and run.count(kind, wrapped)) or self._guess(kind)

    def _attempt(self, function: Callable[[], Any]) -> Any:
        try:
            with torch.random.fork_rng(devices=[]):
                return None if self.why_rough else function()
        except Exception as error:  # The model's code may raise anything.
            self.why_rough = f"its dry run failed ({describe_error(error).splitlines()[0][:200]})"
            return None

    def _guess(self, block: nn.Module) -> BlockCost:
        """Without fused layers, a block keeps about three numbers for each row of its matrices."""
        length, hidden = self.workload.length, getattr(self._config, "hidden_size", None)
        hidden = hidden or max(min(p.shape[-2:], default=1) for p in block.parameters())
        alone, both = (estimate_cost(block, self._config, each) for each in (False, True))
        output, active = length * hidden * self.itemsize, both - alone
        saved = 3 * length * active / hidden * self.itemsize
        forward = Work(2 * length * active, 4 * length * hidden, 3 * saved, 50)
        backward = Work(2 * length * alone, 10 * length * hidden, 6 * saved, 100)
        return BlockCost(forward, backward, saved, saved / 2, saved / 6, output, 4 * output)


class _Stage(NamedTuple):
    """What some ranks of a pipeline each hold."""

    rank: int  # The first of them.
    copies: int
    kinds: Counter[nn.Module]
    outer: list[nn.Parameter]
    tied: list[nn.Parameter]
    is_last: bool


class _Block(NamedTuple):
    """A rank's slice of one."""

    specs: tuple[ParameterSpec, ...]
    cost: BlockCost
    regions: int
    routed: float
    deferrable: float


def _kind_of(block: nn.Module) -> object:
    shapes = tuple((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
    return type(block), shapes, tuple(vars(each).get("sliding_window") for each in block.modules())


def _count_bytes(specs: Sequence[ParameterSpec]) -> Bytes:
    return Bytes(
        sum(spec.size * spec.dtype.itemsize for spec in specs),
        sum(spec.size * spec.precise_dtype.itemsize for spec in specs if spec.role is Role.TRAINED),
    )
