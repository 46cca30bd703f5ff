"""Inspects the stack and bytecode to identify where a script calls `Engine.batches`.

After a load, `for epoch in range(3)` repeats the finished epochs, and `for epoch in range(done, 3)`
does not. The engine gets the same calls from both, so only the loop variables tell them apart.
"""

import dis
import inspect
import itertools
import os
import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from numbers import Integral
from types import CodeType, FrameType

import shoal

Location = list[int | str]

_Instructions = list[dis.Instruction]
_PROGRESS = "epoch_count", "step_count", "step", "extra"  # Attributes of `Engine` and `Loaded`.
_ASSIGNS = "STORE", "UNPACK", "EXTENDED_ARG"  # Prefixes of opcode names.
_PACKAGE_DIR = os.path.dirname(shoal.__file__) + os.sep


class CallSiteInspector:
    def __init__(self) -> None:
        """Loops that enclose this point, such as a sweep's, are not part of the run."""
        self._initial_stack = [(frame.f_code, frame.f_lasti) for frame in _stack()]

    def call_site(self) -> Location:
        """For each function on the stack, which of its caller's calls to it is running.

        Unlike a line number, that stays the same when the script is edited.
        """
        frames = [frame for frame, _ in self._frames()]
        names = [*(frame.f_code.co_name for frame in frames[1:]), "batches"]
        counts = (
            _count_mentions(frame.f_code, frame.f_lasti, name)
            for frame, name in zip(frames, names, strict=False)
        )
        return [f"call {count}" for count in counts if count > 1]

    def loops_over_remainder(self) -> bool:
        """Whether an enclosing loop is over something like `range(epochs - done)`."""
        return any(
            _subtracts(header) or _operands(header) & _trace_progress(frame)[0]
            for frame, initial in self._frames()
            for header, _ in _loops(frame.f_code, frame.f_lasti, initial)
        )

    def may_loop_over_remainder(self) -> bool:
        """Whether a loop is over a parameter, and its function is passed such a difference."""
        for (caller, _), (frame, initial) in itertools.pairwise(self._frames()):
            parameters = set(inspect.getargs(frame.f_code).args)
            headers = (header for header, _ in _loops(frame.f_code, frame.f_lasti, initial))
            uses_parameter = any(_operands(header) & parameters for header in headers)
            if uses_parameter and _trace_progress(caller)[1]:
                return True
        return False

    def loop_values(self, others: Iterable[str] = ("epoch",)) -> Location:
        """The values of the enclosing `for` loops' variables, and of any local `others`."""
        values = []
        for frame, initial in self._frames():
            names = dict.fromkeys([*_loop_variables(frame.f_code, frame.f_lasti, initial), *others])
            values += _read_locals(frame, names)
        return [
            int(value) if isinstance(value, Integral) else str(value)
            for value in values
            if isinstance(value, Integral | str | os.PathLike)
        ]

    def _frames(self) -> Iterator[tuple[FrameType, int]]:
        """The frames that have advanced since `__init__`, each with its offset then, or -1."""
        pairs = itertools.zip_longest(_stack(), self._initial_stack, fillvalue=None)
        moved = itertools.dropwhile(lambda p: p[0] and (p[0].f_code, p[0].f_lasti) == p[1], pairs)
        for number, (frame, before) in enumerate(moved):
            if frame:
                code, offset = before or (None, -1)
                yield frame, offset if number == 0 and code is frame.f_code else -1


def _stack() -> list[FrameType]:
    """The frames outside Shoal, outermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outside = [frame for frame in frames if not frame.f_code.co_filename.startswith(_PACKAGE_DIR)]
    return outside[::-1]


@lru_cache(maxsize=64)
def _count_mentions(code: CodeType, offset: int, name: str) -> int:
    loads = ("LOAD_METHOD", "LOAD_ATTR") + ("LOAD_NAME", "LOAD_GLOBAL") * (name != "batches")
    before = (each for each in dis.get_instructions(code) if each.offset < offset)
    return sum(each.opname in loads and each.argval == name for each in before)


@lru_cache(maxsize=64)
def _loop_variables(code: CodeType, offset: int, initial: int) -> list[str]:
    names: list[str] = []
    for _, body in _loops(code, offset, initial):
        for target in itertools.takewhile(lambda each: each.opname.startswith(_ASSIGNS), body):
            names += _targets(target)
    return names


def _read_locals(frame: FrameType, names: Iterable[str]) -> list[object]:
    variables = frame.f_locals
    values = [variables.get(name) for name in names]
    # Before Python 3.13 it is a copy, which would keep alive what the function deletes.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(variables, dict):
        variables.clear()
    return values


def _trace_progress(frame: FrameType) -> tuple[set[str], bool]:
    """The variables that come from subtracting the run's progress, as `left = epochs - done` does.

    Also returns whether the frame's current call is passed such a number.
    """
    progress, remainders = set(_PROGRESS), set[str]()
    statement: _Instructions = []
    for each in dis.get_instructions(frame.f_code):
        if each.offset >= frame.f_lasti:
            break
        statement.append(each)
        if each.opname.startswith(("STORE", "POP")):
            operands = _operands(statement)
            if operands & remainders or (operands & progress and _subtracts(statement)):
                remainders.update(_targets(each))
            elif operands & progress:
                progress.update(_targets(each))
            statement = [each]  # It may load the next one's first operand too.
    operands = _operands(statement)
    passed = _read_locals(frame, operands & remainders)
    is_passed = any(isinstance(value, Integral) for value in passed)
    return remainders, is_passed or bool(operands & progress and _subtracts(statement))


def _subtracts(code: _Instructions) -> bool:
    """Whether it subtracts anything but a constant."""
    return any(
        each.opname == "BINARY_OP" and "-" in each.argrepr and not isinstance(operand.argval, int)
        for operand, each in itertools.pairwise(code)
    )


def _targets(instruction: dis.Instruction) -> list[str]:
    return _names(instruction)[: instruction.opname.count("STORE")]


def _operands(code: _Instructions) -> set[str]:
    return {name for each in code for name in _names(each)[each.opname.count("STORE") :]}


def _names(instruction: dis.Instruction) -> list[str]:
    if not instruction.opname.startswith(("STORE", "LOAD")) or "CONST" in instruction.opname:
        return []
    # From Python 3.13, one instruction may name two variables.
    named = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    return [name for name in named if isinstance(name, str)]


def _loops(
    code: CodeType, offset: int, initial: int
) -> Iterator[tuple[_Instructions, _Instructions]]:
    """The header and body of each `for` loop that encloses `offset` but not `initial`."""
    instructions = list(dis.get_instructions(code))
    lines = [each.positions and each.positions.lineno for each in instructions]
    for number, loop in enumerate(instructions):
        body = range(loop.offset + 1, loop.argval) if loop.opname == "FOR_ITER" else range(0)
        if offset in body and initial not in body:
            yield instructions[lines.index(lines[number]) : number], instructions[number + 1 :]
