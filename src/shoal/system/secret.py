"""The secret that a job's hosts share: a variable, or else a file that the first run creates."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shoal.errors import ConfigError
from shoal.system import platform

VARIABLE = "SHOAL_SECRET"
_MIN_BYTES, _MAX_BYTES = 16, 1024  # A short secret could be guessed from a recorded proof.


@dataclass(frozen=True)
class Secret:
    key: bytes = field(repr=False)
    source: str


def find_secret() -> Secret:
    if VARIABLE in os.environ:
        remedy = "Set it to the output of `openssl rand -hex 32`, the same on every host"
        return _validate(os.environb[VARIABLE.encode()], VARIABLE, f"{remedy}, or unset it.")
    try:
        path = Path.home() / ".shoal" / "secret"
        if not path.exists():
            _create(path)
        return _read(path)
    except ConfigError:
        raise
    except (OSError, RuntimeError) as error:  # The second is for a user who has no home.
        raise ConfigError(
            f"A job on several hosts needs a secret, and ~/.shoal/secret cannot be read or made "
            f"({error}). Set {VARIABLE} to the same random text on every host."
        ) from None


def _create(path: Path) -> None:
    """Hosts that share a home may race here. A hard link is atomic, and only one succeeds."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # Its mode is 600.
        print(secrets.token_hex(32), file=file, flush=True)
        platform.sync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)


def _read(path: Path) -> Secret:
    remedy = "Delete it, and the next run makes a new one for you to copy to the other hosts."
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        raise ConfigError(f"{path} should hold the job's secret, and is not a file. {remedy}")
    if mode & 0o077:
        raise ConfigError(
            f"{path} holds the job's secret, and other users have access to it (its mode is "
            f"{stat.S_IMODE(mode):o}). Run `chmod 600 {path}`. If they may have read it, replace "
            "it on every host."
        )
    with path.open("rb") as file:
        return _validate(file.read(_MAX_BYTES + 1), str(path), remedy)


def _validate(text: bytes, source: str, remedy: str) -> Secret:
    key = text.strip()
    if len(key) < _MIN_BYTES or len(text) > _MAX_BYTES:
        problem = "too long" if len(text) > _MAX_BYTES else "too short" if key else "empty"
        raise ConfigError(
            f"The secret in {source} is {problem}: it needs {_MIN_BYTES} to {_MAX_BYTES} bytes. "
            f"{remedy}"
        )
    return Secret(key, source)
