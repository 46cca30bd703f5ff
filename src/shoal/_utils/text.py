"""Reading and decoding of the text files that users write."""

import json
from pathlib import Path

from shoal.errors import ConfigError, ShoalError


def read_text(path: Path, kind: str, most_bytes: int, advice: str = "") -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(most_bytes + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(raw) > most_bytes:
        limit = f"a {kind}'s limit of {most_bytes // 1000:,} kB"
        raise ConfigError(f"{path} is over {limit}. {advice}".strip())
    return decode_text(raw, path)


def decode_text(raw: bytes, name: object, error_type: type[ShoalError] = ConfigError) -> str:
    """Reads UTF-8, UTF-16 and UTF-32. A legacy code page cannot be detected, so it is an error."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise error_type(
            f"{name}:{line}: this is not valid {error.encoding.upper()}. If it is text, save it "
            "again as UTF-8."
        ) from None
