"""Finds the statements of Shoal that wait for an accelerator, and changes them in a rank."""

import ast
import importlib
import inspect
from functools import partial
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import shoal

SOURCE = Path(shoal.__file__).parent
WITH_ARGUMENTS = {"wait_event", "wait_stream", "record_stream", "finish_uploads"}
WITH_ARGUMENTS |= {"synchronize", "synchronize_all_streams"}
WITHOUT_ARGUMENTS = {"wait", "finish"}  # Threads and stores take a limit or keys.
# These wait only for the host: its processes, its sockets and its own collectives.
ON_THE_HOST = (
    *("comm/backend/work.py", "comm/control/", "comm/network/", "symmetric.py", "sharding/shared/"),
    *("comm/exit_hooks.py", "sharding/partitioned/negotiation.py"),
    *("compat/", "diagnostics/", "launch/", "system/platform/", "system/tunnel.py"),
)
NEED_A_LAUNCHER = "engine/survival/"  # tests/survival runs them on the simulated accelerator.
HOST_STATEMENTS = {
    "self.barrier(timeout).wait()",
    "group.all_reduce(whole).wait()",
    "scattering.wait()",
    "self._placement.all_reduce(squares).wait()",
}


class Wait(NamedTuple):
    file: str
    line: int
    text: str

    def __str__(self):
        return f"{self.file}:{self.line} {self.text}"


def find():
    files = (path.relative_to(SOURCE).as_posix() for path in sorted(SOURCE.rglob("*.py")))
    return [
        Wait(file, statement.lineno, ast.unparse(statement))
        for file in files
        if not file.startswith((*ON_THE_HOST, NEED_A_LAUNCHER))
        for statement in _waits_in(ast.parse((SOURCE / file).read_text()))
        if ast.unparse(statement) not in HOST_STATEMENTS
    ]


def remove(wait):
    """What it waits for is still evaluated, so a collective is still started."""

    def edit(statement):
        if statement.lineno == wait.line:
            statement.value = statement.value.func

    _rewrite(wait.file, edit)


def trace(waits, log):
    """Each that runs from now on appends its place to the file `log`, once."""
    seen = set()

    def note(place):
        if place not in seen:
            seen.add(place)
            with open(log, "a") as file:
                print(place, file=file)

    def edit(file, statement):
        call = ast.parse(f"_note_wait('{file}:{statement.lineno}')", mode="eval").body
        statement.value = ast.BoolOp(ast.Or(), [call, statement.value])

    for file in {wait.file for wait in waits}:
        _rewrite(file, partial(edit, file))._note_wait = note


def _waits_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
            if name in WITH_ARGUMENTS or (name in WITHOUT_ARGUMENTS and not call.args):
                yield node


def _rewrite(file, edit):
    """Gives the module's functions new code in place, as others already refer to them."""
    module = importlib.import_module(f"shoal.{file.removesuffix('.py').replace('/', '.')}")
    tree = ast.parse((SOURCE / file).read_text())
    for statement in list(_waits_in(tree)):
        edit(statement)
    compiled = compile(ast.fix_missing_locations(tree), module.__file__, "exec")
    codes = {(code.co_qualname, code.co_firstlineno): code for code in _codes_in(compiled)}
    for function in _functions_in(module, module.__name__):
        old = function.__code__
        if old.co_filename == module.__file__:
            function.__code__ = codes[old.co_qualname, old.co_firstlineno]
    return module


def _codes_in(code):
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes_in(each)


def _functions_in(owner, module):
    for value in vars(owner).values():
        if inspect.isclass(value):
            yield from _functions_in(value, module) if value.__module__ == module else ()
        elif isinstance(value, property):
            yield value.fget
        elif inspect.isfunction(function := inspect.unwrap(_inner(value))):
            yield function


def _inner(value):
    """Without asking objects such as `torch.ops`, which have every attribute."""
    inner = inspect.getattr_static(value, "func", value)
    return (
        inner
        if inspect.isfunction(inner) or isinstance(inner, staticmethod | classmethod)
        else None
    )
