"""Where in the user's script a loop over batches begins.

After a load, `for epoch in range(3)` goes through the finished epochs again, and
`for epoch in range(done, 3)` does not. The engine gets the same calls from both, so only the
loops' own variables tell them apart.
"""

import dis
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from numbers import Integral
from types import CodeType, FrameType

import shoal

Location = list[int | str]

_Code = list[dis.Instruction]
_PROGRESS = "epoch_count", "step_count", "step", "extra"  # Of an engine, and of what it loaded.
_OURS = os.path.dirname(shoal.__file__) + os.sep


class Script:
    def __init__(self) -> None:
        """Loops around this point, as over the runs of a sweep, are not part of the run."""
        self._outset = [(frame.f_code, frame.f_lasti) for frame in _stack()]

    def call_site(self) -> Location:
        """For each function on the way here, which of its caller's calls to it this is.

        Unlike a line number, that stays the same when the script is edited.
        """
        frames = [frame for frame, _ in self._frames()]
        names = [*(frame.f_code.co_name for frame in frames[1:]), "batches"]
        counts = (
            _count_mentions(frame.f_code, frame.f_lasti, name)
            for frame, name in zip(frames, names, strict=False)
        )
        return [f"call {count}" for count in counts if count > 1]

    def counts_what_is_left(self) -> bool:
        """Whether a loop around here is over something like `range(epochs - done)`."""
        progress, left = set(_PROGRESS), set[str]()  # The names of `done`, and of differences.
        frames = list(self._frames())
        for (frame, outset), inner in itertools.zip_longest(frames, frames[1:]):
            for statement, targets in _assignments(frame, inner and inner[0].f_code):
                operands = _operands(statement)
                if operands & left or (operands & progress and _subtracts(statement)):
                    left |= targets
                elif operands & progress:
                    progress |= targets
            heads = (head for head, _ in _loops(frame.f_code, frame.f_lasti, outset))
            if any(_subtracts(head) or _operands(head) & left for head in heads):
                return True
        return False

    def counters(self) -> Location:
        """The variables of the `for` loops around here, and any `epoch` of a `while` loop."""
        values = []
        for frame, outset in self._frames():
            names = dict.fromkeys([*_loop_variables(frame.f_code, frame.f_lasti, outset), "epoch"])
            variables = frame.f_locals
            values += [variables.get(name) for name in names]
            # Before Python 3.13 it is a copy, which would keep alive what the function deletes.
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
                variables.clear()
        return [
            int(value) if isinstance(value, Integral) else str(value)
            for value in values
            if isinstance(value, Integral | str | os.PathLike)
        ]

    def _frames(self) -> Iterator[tuple[FrameType, int]]:
        """Those that have moved on since the outset. The first comes with where it was then."""
        pairs = itertools.zip_longest(_stack(), self._outset, fillvalue=None)
        moved = itertools.dropwhile(lambda p: p[0] and (p[0].f_code, p[0].f_lasti) == p[1], pairs)
        for number, (frame, was) in enumerate(moved):
            if frame:
                yield frame, was[1] if was and not number and was[0] is frame.f_code else -1


def _stack() -> list[FrameType]:
    """Outermost first, without Shoal's own."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        frames += [] if frame.f_code.co_filename.startswith(_OURS) else [frame]
        frame = frame.f_back
    return frames[::-1]


@lru_cache(maxsize=64)
def _count_mentions(code: CodeType, here: int, name: str) -> int:
    loads = ("LOAD_METHOD", "LOAD_ATTR") + ("LOAD_NAME", "LOAD_GLOBAL") * (name != "batches")
    before = (each for each in dis.get_instructions(code) if each.offset < here)
    return sum(each.opname in loads and each.argval == name for each in before)


@lru_cache(maxsize=64)
def _loop_variables(code: CodeType, here: int, outset: int) -> list[str]:
    names: list[str] = []
    for _, body in _loops(code, here, outset):
        for target in itertools.takewhile(_is_assignment, body):
            names += _targets(target)
    return names


def _assignments(frame: FrameType, callee: CodeType | None) -> Iterator[tuple[_Code, set[str]]]:
    """The statements so far, with what each assigns to. The last passes `callee` its arguments."""
    statement: _Code = []
    for each in dis.get_instructions(frame.f_code):
        if each.offset >= frame.f_lasti:
            break
        statement.append(each)
        if each.opname.startswith(("STORE", "POP")):
            yield statement, set(_targets(each))
            statement = [each]  # It may load the next one's first operand too.
    if callee:
        yield statement, set(callee.co_varnames[: callee.co_argcount + callee.co_kwonlyargcount])


def _subtracts(code: _Code) -> bool:
    """Whether it subtracts anything but a constant."""
    return any(
        each.opname == "BINARY_OP" and "-" in each.argrepr and not isinstance(operand.argval, int)
        for operand, each in itertools.pairwise(code)
    )


def _targets(instruction: dis.Instruction) -> list[str]:
    return _names(instruction)[: instruction.opname.count("STORE")]


def _operands(code: _Code) -> set[str]:
    return {name for each in code for name in _names(each)[each.opname.count("STORE") :]}


def _names(instruction: dis.Instruction) -> list[str]:
    if not instruction.opname.startswith(("STORE", "LOAD")) or "CONST" in instruction.opname:
        return []
    # From Python 3.13, one instruction may name two variables.
    named = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return [name for name in named if isinstance(name, str)]


def _loops(code: CodeType, here: int, outset: int) -> Iterator[tuple[_Code, _Code]]:
    """The first line and the body of each `for` loop that is around `here`, and not `outset`."""
    instructions = list(dis.get_instructions(code))
    lines = [each.positions and each.positions.lineno for each in instructions]
    for number, loop in enumerate(instructions):
        body = range(loop.offset + 1, loop.argval) if loop.opname == "FOR_ITER" else range(0)
        if here in body and outset not in body:
            yield instructions[lines.index(lines[number]) : number], instructions[number + 1 :]


def _is_assignment(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE", "UNPACK", "EXTENDED_ARG"))
