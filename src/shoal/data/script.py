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
from collections.abc import Iterable, Iterator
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
        return any(
            _subtracts(head) or _operands(head) & _trace_progress(frame)[0]
            for frame, outset in self._frames()
            for head, _ in _loops(frame.f_code, frame.f_lasti, outset)
        )

    def may_count_what_is_left(self) -> bool:
        """Whether a loop is over a parameter, and its function is passed such a difference."""
        for (caller, _), (frame, outset) in itertools.pairwise(self._frames()):
            parameters = set(inspect.getargs(frame.f_code).args)
            heads = (head for head, _ in _loops(frame.f_code, frame.f_lasti, outset))
            if any(_operands(head) & parameters for head in heads) and _trace_progress(caller)[1]:
                return True
        return False

    def counters(self) -> Location:
        """The variables of the `for` loops around here, and any `epoch` of a `while` loop."""
        values = []
        for frame, outset in self._frames():
            names = dict.fromkeys([*_loop_variables(frame.f_code, frame.f_lasti, outset), "epoch"])
            values += _read(frame, names)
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


def _read(frame: FrameType, names: Iterable[str]) -> list[object]:
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    # Before Python 3.13 it is a copy, which would keep alive what the function deletes.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
        variables.clear()
    return values


def _trace_progress(frame: FrameType) -> tuple[set[str], bool]:
    """The variables that come from subtracting the run's progress, as `left = epochs - done` does.

    And whether the call that the frame is in is passed such a number.
    """
    progress, left = set(_PROGRESS), set[str]()
    statement: _Code = []
    for each in dis.get_instructions(frame.f_code):
        if each.offset >= frame.f_lasti:
            break
        statement.append(each)
        if each.opname.startswith(("STORE", "POP")):
            operands = _operands(statement)
            if operands & left or (operands & progress and _subtracts(statement)):
                left.update(_targets(each))
            elif operands & progress:
                progress.update(_targets(each))
            statement = [each]  # It may load the next one's first operand too.
    operands = _operands(statement)
    is_passed = any(isinstance(value, Integral) for value in _read(frame, operands & left))
    return left, is_passed or bool(operands & progress and _subtracts(statement))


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
