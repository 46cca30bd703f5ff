"""Starts the inspected Python once, to get its version and search path."""

import ast
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# It imports only built-in modules, which no file in the working folder can shadow.
_QUERY = (
    "import sys, _imp; print(); print(ascii((sys.executable, '%d.%d.%d' % sys.version_info[:3], "
    "[path for path in sys.path if path], _imp.extension_suffixes())))"
)
_TIMEOUT = 30


class InterpreterError(Exception):
    """The interpreter cannot be started or read, or gives no answer."""


@dataclass(frozen=True)
class Interpreter:
    program: Path
    version: str
    sys_path: list[Path]
    suffixes: list[str]  # Of its extension modules.


def query_interpreter(python: str, environment: Mapping[str, str]) -> Interpreter:
    """`python` is a program, or the folder of a virtual environment."""
    program = os.path.join(python, "bin/python") if os.path.isdir(python) else python
    try:
        answer = subprocess.run(
            [shutil.which(program, path=environment.get("PATH")) or program, "-c", _QUERY],
            env={name: value for name, value in environment.items() if name != "LD_PRELOAD"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except OSError as error:
        raise InterpreterError(f"{program} cannot be started: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise InterpreterError(f"{program} did not start within {_TIMEOUT} s") from None
    try:
        line = next(line for line in answer.stdout.splitlines()[::-1] if line.startswith(b"("))
        executable, version, folders, suffixes = ast.literal_eval(line.decode())
        return Interpreter(Path(executable), version, [*map(Path, folders)], suffixes)
    except (StopIteration, ValueError, SyntaxError, TypeError):
        reason = answer.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InterpreterError(f"{program} is not a working Python. {reason}".strip(". ")) from None
