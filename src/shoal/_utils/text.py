"""Decoding of the text files that users write."""

import json

from shoal.errors import ConfigError, ShoalError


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
