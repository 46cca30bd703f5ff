"""Asks a Python where it looks for packages."""

import ast
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# It imports only what is built in, so no file in the working folder can stand in for a module.
_QUESTION = (
    "import sys, _imp; print(); print(ascii((sys.executable, '%d.%d.%d' % sys.version_info[:3], "
    "[path for path in sys.path if path], _imp.extension_suffixes())))"
)
_PATIENCE = 30


class Unresponsive(Exception):
    pass


@dataclass(frozen=True)
class Interpreter:
    program: Path
    version: str
    folders: list[Path]
    suffixes: list[str]  # Of its extension modules.


def ask(python: str, environment: Mapping[str, str]) -> Interpreter:
    """`python` is a program, or the folder of a virtual environment."""
    program = os.path.join(python, "bin/python") if os.path.isdir(python) else python
    try:
        answer = subprocess.run(
            [shutil.which(program, path=environment.get("PATH")) or program, "-c", _QUESTION],
            env={name: value for name, value in environment.items() if name != "LD_PRELOAD"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
        )
    except OSError as error:
        raise Unresponsive(f"{program} cannot be started: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise Unresponsive(f"{program} did not start within {_PATIENCE} s") from None
    try:
        line = next(line for line in answer.stdout.splitlines()[::-1] if line.startswith(b"("))
        executable, version, folders, suffixes = ast.literal_eval(line.decode())
        return Interpreter(Path(executable), version, [*map(Path, folders)], suffixes)
    except (StopIteration, ValueError, SyntaxError, TypeError):
        complaint = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unresponsive(
            f"{program} is not a Python that works. {complaint}".strip(". ")
        ) from None
