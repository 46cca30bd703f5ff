"""Finds a model's repeated blocks, embeddings and heads. Each becomes a unit of the layout."""

import enum
from collections import Counter
from collections.abc import Collection, Sequence

from torch import nn

ROOT_UNIT = ""  # The name of the unit that holds the parameters outside all blocks.
ABSENT_UNIT = "other stages"  # That of the parameters which only other stages or experts have.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
LEAST_OUTER_BYTES = 1 << 20  # A smaller embedding or head is not worth a collective of its own.


class Ends(enum.Flag):
    """Where an *outer unit* is used: an embedding before the blocks, or a head after them."""

    BEFORE = enum.auto()
    AFTER = enum.auto()


class Chain(nn.Module):
    """A model that is already cut for a pipeline. Its children are blocks, whatever their types."""

    def stage_modules(self) -> Sequence[nn.Module]:
        """What `forward` calls, in turn. The `modules()` of each are all that its stage needs.

        A rank needs values only for those of its own stages.
        """
        raise NotImplementedError


def find_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules that share a container with others of their type, by name."""
    blocks = {}
    kinds = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
        has_forward = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        is_block = has_forward and (repeated or isinstance(module, Chain))
        if is_block and next(child.parameters(), None) is not None:
            blocks[prefix + name] = child
        else:
            blocks |= find_blocks(child, f"{prefix}{name}.")
    return blocks


def find_outer_units(
    model: nn.Module, blocks: Collection[str]
) -> dict[nn.Parameter, tuple[str, Ends]]:
    """By parameter, the name and the ends of its outer unit. Tied weights share one."""
    found: dict[nn.Parameter, tuple[str, Ends]] = {}
    left, inside = len(blocks), tuple(f"{name}." for name in blocks)
    for name, module in model.named_modules(remove_duplicate=False) if blocks else ():
        left -= name in blocks
        if f"{name}.".startswith(inside) or not isinstance(module, nn.Embedding | nn.Linear):
            continue
        own = list(module.parameters(recurse=False))
        is_head = isinstance(module, nn.Linear)
        unit, ends = next((found[each] for each in own if each in found), (name, Ends(0)))
        if sum(each.nbytes for each in own) >= LEAST_OUTER_BYTES and not (is_head and left):
            members = [*own, *(each for each, (other, _) in found.items() if other == unit)]
            found |= dict.fromkeys(members, (unit, ends | (Ends.AFTER if is_head else Ends.BEFORE)))
    return found
