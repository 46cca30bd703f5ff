"""Finds the repeated blocks of a model. Each becomes a unit of the layout."""

from collections import Counter

from torch import nn

ROOT_UNIT = ""  # The name of the unit that holds the parameters outside all blocks.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules that share a container with others of their type, by name."""
    blocks = {}
    kinds = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
        has_forward = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if repeated and has_forward and next(child.parameters(), None) is not None:
            blocks[prefix + name] = child
        else:
            blocks |= find_blocks(child, f"{prefix}{name}.")
    return blocks
