"""Gives each module of a model to the stages that run it.

A block has one stage. A *layer* is any other module with weights and no blocks inside, such as an
embedding or a head. It goes to the stage of the block before it, or to several if that is in doubt.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from shoal.config import Config
from shoal.errors import ConfigError
from shoal.hf.models import bare_name, find_pretrained
from shoal.parallel.pipeline.balance import balance, estimate_cost
from shoal.parallel.pipeline.call_order import find_uses
from shoal.sharding.layout.blocks import Chain, find_blocks


@dataclass(frozen=True)
class Stages:
    count: int
    ranks: int
    blocks: dict[nn.Module, int]  # In the order in which they run.
    layers: dict[nn.Module, set[int]]  # With the modules inside them.
    outer: list[nn.Module]  # Those that hold blocks. Their own parameters are on every stage.

    def runs(self, stage: int, module: nn.Module) -> bool:
        """Past the last stage, the count goes on with the first."""
        stage %= self.count
        return self.blocks.get(module) == stage or stage in self.layers.get(module, ())

    def is_on_rank_of(self, stage: int, module: nn.Module) -> bool:
        return any(self.runs(each, module) for each in range(stage, stage + self.count, self.ranks))

    def find_holders(self) -> dict[nn.Parameter, list[int]]:
        """The ranks that hold each parameter. There are several if it is tied."""
        stages: dict[nn.Parameter, set[int]] = {}
        for parameter, theirs in (
            *((p, {stage}) for block, stage in self.blocks.items() for p in block.parameters()),
            *((p, theirs) for layer, theirs in self.layers.items() for p in layer.parameters()),
            *((p, range(self.count)) for each in self.outer for p in each.parameters(False)),
        ):
            stages.setdefault(parameter, set()).update(theirs)
        return {p: sorted({each % self.ranks for each in theirs}) for p, theirs in stages.items()}


def plan_stages(model: nn.Module, config: Config) -> Stages:
    if isinstance(model, Chain):
        return _take_stages(model, config)
    tree, ranks, split = _Tree(model), config.pipeline_parallel, config.pipeline_split
    count = config.pipeline_stages
    if len(tree.blocks) < count:
        each = f", {count // ranks} for each of pipeline_parallel={ranks}" * (count > ranks)
        raise ConfigError(
            f"{type(model).__name__} has {len(tree.blocks)} repeated blocks, which is too few for "
            f"{count} stages{each}. "
            + (
                "Use fewer stages, and leave the other ranks to data parallelism."
                if len(tree.blocks) > 1
                else "Put its layers in a ModuleList or a Sequential, or drop pipeline_parallel."
            )
        )
    starts = balance(tree.costs(), count) if split is None else [0, *tree.find(split)]
    stage_at = [
        stage
        for stage, (start, stop) in enumerate(pairwise([*starts, len(tree.blocks)]))
        for _ in range(start, stop)
    ]
    layers: dict[nn.Module, set[int]] = {}
    for layer, places in tree.places.items():
        for module in layer.modules():
            if _has_state(module):
                layers.setdefault(module, set()).update(stage_at[at] for at in places)
    return Stages(count, ranks, dict(zip(tree.blocks, stage_at, strict=True)), layers, tree.outer)


def _take_stages(model: Chain, config: Config) -> Stages:
    blocks = {block: stage for stage, block in enumerate(model.stage_modules())}
    if config.pipeline_split is not None or config.pipeline_stages != len(blocks):
        raise ConfigError(
            f"{type(model).__name__} has cut itself into {len(blocks)} stages. Set "
            "pipeline_parallel to that, and give no pipeline_split."
        )
    layers: dict[nn.Module, set[int]] = {}
    for block, stage in blocks.items():
        for module in block.modules():
            if module is not block and next(module.parameters(), None) is not None:
                layers.setdefault(module, set()).add(stage)
    return Stages(len(blocks), config.pipeline_parallel, blocks, layers, [model])


class _Tree:
    """A model's blocks in the order in which they run, and where its layers lie between them."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._named = model, find_blocks(model)
        self._is_block = set(self._named.values())
        self._total = len(self._is_block)
        self.blocks: list[nn.Module] = []
        self.places: dict[nn.Module, set[int]] = {}  # Of the blocks that each layer may follow.
        self.outer: list[nn.Module] = []
        self._add(model)

    def costs(self) -> list[float]:
        """Of each block, with the layers that follow it."""
        _, pretrained = find_pretrained(self._model) or ("", None)
        config = pretrained and pretrained.config.get_text_config()
        groups = [[block] for block in self.blocks]
        for layer, places in self.places.items():
            groups[0 if isinstance(layer, nn.Embedding) else max(places)].append(layer)
        costs, is_trained = (
            [],
            any(p.requires_grad for m in self.outer for p in m.parameters(False)),
        )
        for group in groups:
            is_trained |= any(p.requires_grad for each in group for p in each.parameters())
            costs.append(sum(estimate_cost(each, config, is_trained) for each in group))
        return costs

    def find(self, names: Sequence[str]) -> list[int]:
        """The positions of the blocks that `Config.pipeline_split` names."""
        at = {block: position for position, block in enumerate(self.blocks)}
        known = {
            alias: at[block]
            for name, block in self._named.items()
            for alias in (bare_name(name), name)
        }
        listed = sorted({bare_name(name) for name in self._named}, key=known.__getitem__)
        if unknown := [name for name in names if name not in known]:
            raise ConfigError(
                f"pipeline_split has {unknown[0]!r}, which is not one of the model's blocks. They "
                f"go from {listed[0]!r} to {listed[-1]!r}."
            )
        positions = [known[name] for name in names]
        if any(first >= second for first, second in pairwise([0, *positions])):
            raise ConfigError(
                f"pipeline_split is {list(names)}, which leaves a stage with no block. Name the "
                f"first block of each stage but the first, in order, and so not {listed[0]!r}."
            )
        return positions

    def _add(self, module: nn.Module) -> None:
        if module in self._is_block:
            self.blocks += [module] * (module not in self.blocks)
            return
        self.outer.append(module)
        children = dict(module.named_children())
        uses = list(find_uses(module))
        is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        order = list(children) if is_container else [use.name for use in uses]
        holders = [n for n, c in children.items() if not self._is_block.isdisjoint(c.modules())]
        if is_known := set(holders) <= set(order):
            holders.sort(key=lambda name: -order[::-1].index(name))
        first, ends = self._position, dict[str, int]()
        for name in holders:
            self._add(children[name])
            ends[name] = self._position
        for name, child in children.items():
            if name in ends or not _has_state(child):
                continue
            places = set(_places(name, order, ends, first)) if is_known else set()
            if not places:
                places = set(_places(name, list(children), ends, first))
                places |= set() if isinstance(child, nn.Embedding) else {first, self._position}
            if any(use.reads_weights for use in uses if use.name == name):
                # Stages that only replay this code compute with those weights too.
                reads = [use.name if use.name in ends or use.reads_weights else "" for use in uses]
                places |= set(range(min(_places(name, reads, ends, first)), self._total))
            self.places.setdefault(child, set()).update(places)

    @property
    def _position(self) -> int:
        return max(len(self.blocks) - 1, 0)


def _has_state(module: nn.Module) -> bool:
    """A batch norm without weights still has statistics, which only one stage may update."""
    has_statistics = any(getattr(each, "track_running_stats", False) for each in module.modules())
    return has_statistics or next(module.parameters(), None) is not None


def _places(name: str, order: list[str], ends: dict[str, int], first: int) -> Iterator[int]:
    """A list of blocks may be mentioned before it runs, so a use in between gives two places."""
    for at in (at for at, each in enumerate(order) if each == name):
        begun = [holder for holder in ends if holder in order[:at]]
        yield max((ends[holder] for holder in begun), default=first)
        yield max((ends[holder] for holder in begun if holder not in order[at:]), default=first)
