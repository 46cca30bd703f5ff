"""Reads a config from a dict, a file, JSON text or base64."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson

from shoal._utils.text import decode_text
from shoal.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16


def read_config(source: Any) -> tuple[dict[str, Any], str]:
    """A copy of the contents, and what to call the source in messages."""
    if isinstance(source, Mapping):
        return _copy(source, "the config"), "the config"
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A config is a dict or a file's path, not a {type(source).__name__}.")
    name = os.fspath(source)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        if name.lstrip().startswith("{"):
            raw = name.encode()
        elif not (raw := _from_base64(name)).lstrip().startswith(b"{"):
            reason = getattr(error, "strerror", error)
            raise ConfigError(f"Cannot read the config {name[:200]}: {reason}.") from None
        name = "the config"
    return _copy(_parse(raw, name), name), name


def _from_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text)
    except ValueError:
        return b""


def _parse(raw: bytes, name: str) -> Mapping[str, Any]:
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{name} has more than 1 MiB, too much for a config. Give the JSON file.")

    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for key, value in pairs:
            if key in section and not is_comment(key):
                raise ConfigError(f"{name}: {key!r} is given twice in one section. Remove one.")
            section[key] = value
        return section

    text = re.sub(r"\r\n?", "\n", decode_text(raw, name))
    try:
        contents = hjson.loads(text, object_pairs_hook=reject_duplicates)
    except hjson.HjsonDecodeError as error:
        problem = error.msg.replace(" %r", "").rstrip(".")
        raise ConfigError(
            f"{name}, line {error.lineno}: {problem}. A config is JSON, which may have comments "
            "and trailing commas."
        ) from None
    except RecursionError:
        raise _too_deep(name) from None
    except (IndexError, ValueError, OverflowError):
        raise ConfigError(f"{name} has an unfinished comment or an oversized number.") from None
    if not isinstance(contents, dict) or not contents:
        raise ConfigError(f'{name} holds no keys. A config looks like {{"train_batch_size": 16}}.')
    return contents


def is_comment(key: str) -> bool:
    return key.startswith(("_", "//", "#", "$")) or key in ("comment", "description")


def _copy(value: Any, name: str, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise _too_deep(name)
    if isinstance(value, Mapping):
        return {str(key): _copy(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item, name, depth + 1) for item in value]
    return value


def _too_deep(name: str) -> ConfigError:
    return ConfigError(f"{name} nests more than {MAX_DEPTH} deep, too much for a config.")
