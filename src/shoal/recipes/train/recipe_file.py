"""Reads and writes `--recipe` files: YAML, with a key for each option."""

import difflib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from shoal._utils.text import read_text
from shoal.errors import ConfigError

MAX_BYTES = 10**6
_NULL = "tag:yaml.org,2002:null"


def read_recipe(
    path: Path, takes_list: Mapping[str, bool], find_fault: Callable[[str, Any], str | None]
) -> dict[str, Any]:
    """The values as text, which is parsed as a command line's is. `takes_list` has each option."""
    options: dict[str, Any] = {}
    for key, value in _compose(path):
        where = f"{path}:{key.start_mark.line + 1}"
        name = key.value.lstrip("-").replace("_", "-") if isinstance(key.value, str) else ""
        if name not in takes_list:
            close = "".join(
                f" Did you mean {each}?" for each in difflib.get_close_matches(name, takes_list, 1)
            )
            raise ConfigError(f"{where}: `shoal train` has no option {name[:40]!r}.{close}")
        if name in options:
            raise ConfigError(f"{where}: {name} is given twice. Remove one.")
        options[name] = None if value.tag == _NULL else _to_text(value, takes_list[name])
        if options[name] is None and value.tag != _NULL:
            what = "a value, or a list of values" if takes_list[name] else "one value"
            raise ConfigError(f"{where}: {name} takes {what}.")
        if options[name] is not None and (fault := find_fault(name, options[name])):
            raise ConfigError(f"{where}: {name}: {fault}")
    return {name: value for name, value in options.items() if value is not None}


def format_recipe(options: Mapping[str, Any]) -> str:
    text: str = yaml.safe_dump(dict(options), sort_keys=False, allow_unicode=True)
    return f"# To repeat this run: shoal train --recipe recipe.yaml\n{text}"


def _compose(path: Path) -> list[tuple[Any, Any]]:
    """Only to nodes, so that no tag builds an object and no alias is expanded."""
    text = read_text(path, "recipe", MAX_BYTES, "Name the data as --data.")
    try:
        root = yaml.compose(text.expandtabs(2), yaml.SafeLoader)
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply. A value is at most a list.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or getattr(error, "reason", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        raise ConfigError(f"{where}: this is not valid YAML ({cause}).") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must have a line for each option, such as `lr: 1e-4`.")
    return list(root.value)


def _to_text(node: Any, takes_list: bool) -> str | list[str] | None:
    if isinstance(node, yaml.ScalarNode):
        return [node.value] if takes_list else str(node.value)
    is_mapping = isinstance(node, yaml.MappingNode)  # `columns` may be one.
    items = node.value if is_mapping else [(each,) for each in node.value]
    if takes_list and all(isinstance(part, yaml.ScalarNode) for item in items for part in item):
        return ["=".join(part.value for part in item) for item in items]
    return None
