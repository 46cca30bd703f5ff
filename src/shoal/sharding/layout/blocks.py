"""Finds the repeated blocks of a model. Each becomes a unit of the layout."""

from collections import Counter

from torch import nn

REST = ""  # The name of the unit that holds what is in no block.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules that sit in a container beside others of their type."""
    blocks = {}
    kinds = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
        runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if repeated and runs and next(child.parameters(), None) is not None:
            blocks[prefix + name] = child
        else:
            blocks |= find_blocks(child, f"{prefix}{name}.")
    return blocks
