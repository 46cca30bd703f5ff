"""What each rank of `shoal run` starts as: it takes its cores, then runs the user's program.

The launcher and its ranks talk through one folder. It holds the plan, and a report from each rank
that failed, so that the launcher can show the first real error once.
"""

import contextlib
import ctypes
import importlib.util
import io
import json
import os
import signal
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from types import ModuleType, TracebackType

import shoal
from shoal.errors import ConfigError, RankFailure, ShoalError

_PR_SET_PDEATHSIG = 1
_REPORT_BYTES = 1 << 14
_PACKAGE = os.path.dirname(shoal.__file__) + os.sep


@dataclass(frozen=True)
class Plan:
    program: str
    is_module: bool
    arguments: list[str]
    cpus: list[list[int]]  # By local rank.
    environment: dict[str, str]
    launcher_pid: int
    earlier_ranks: int  # Of other launchers on this host.
    pass_local_rank: bool

    def write(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class Report:
    time: float
    is_echo: bool  # It follows from Ctrl-C, or from what happened on another rank.
    exit_code: int
    summary: str  # Equal on ranks that failed alike.
    text: str
    has_traceback: bool = False

    @staticmethod
    def reserve(folder: Path, rank: int) -> None:
        """Takes the room for it ahead, since a full disk is a common cause of failure."""
        with contextlib.suppress(OSError):
            (folder / f"{rank}.draft").write_bytes(b" " * _REPORT_BYTES)

    def write(self, folder: Path, rank: int) -> bool:
        """Returns whether it could."""
        draft = folder / f"{rank}.draft"
        try:
            with draft.open("r+") as file:
                file.write(json.dumps(asdict(self)))
            draft.replace(folder / f"{rank}.report")
        except OSError:
            return False
        return True

    @staticmethod
    def read(folder: Path, rank: int) -> "Report | None":
        try:
            return Report(**json.loads((folder / f"{rank}.report").read_text()))
        except FileNotFoundError:
            return None

    @staticmethod
    def clear(folder: Path) -> None:
        for path in folder.glob("*.report"):
            path.unlink()


def main(folder: Path) -> None:
    plan = Plan(**json.loads((folder / "plan.json").read_text()))
    _set_up_process(plan)
    pid, rank = os.getpid(), int(os.environ["RANK"])
    Report.reserve(folder, rank)
    reported: list[BaseException] = []

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if error not in reported:
            sys.__excepthook__(kind, error, trace)

    sys.excepthook = show
    try:
        _run_as_main(plan)
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (0, None)):
            raise
        report = _make_report(error, rank)
        if not report.write(folder, rank):
            raise  # Python shows it, in the launcher's place.
        if isinstance(error, SystemExit):
            sys.exit(report.exit_code)  # Without its message, which the launcher shows.
        reported.append(error)
        raise


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _set_up_process(plan: Plan) -> None:
    die_with_parent()
    if os.getppid() != plan.launcher_pid:
        sys.exit("The launcher has ended.")
    # A launcher that a shell started in the background hands down a SIGINT that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.sched_setaffinity(0, plan.cpus[int(os.environ["LOCAL_RANK"])])
    os.environ.update(plan.environment)
    os.environ["LOCAL_RANK"] = str(plan.earlier_ranks + int(os.environ["LOCAL_RANK"]))
    for stream in (sys.stdout, sys.stderr):
        # Whole lines, at once: the ranks' output neither lags nor mingles within a line.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def _run_as_main(plan: Plan) -> None:
    """As `python` would. Runpy would take `__main__` away again before exit handlers run."""
    if plan.is_module:
        if not plan.program.startswith("shoal."):
            sys.path.insert(0, os.getcwd())
        spec = importlib.util.find_spec(plan.program)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{plan.program}.__main__")
        get_code = getattr(spec and spec.loader, "get_code", None)
        if not spec or not get_code:
            raise ConfigError(f"There is no module {plan.program} that can be run.")
        module, code = importlib.util.module_from_spec(spec), get_code(spec.name)
        module.__name__ = "__main__"
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(plan.program)))
        module = ModuleType("__main__")
        module.__file__ = path = os.path.abspath(plan.program)
        code = compile(Path(path).read_bytes(), path, "exec")
    assert code
    sys.argv = [str(module.__file__) if plan.is_module else plan.program, *plan.arguments]
    if plan.pass_local_rank:
        sys.argv.insert(1, f"--local_rank={os.environ['LOCAL_RANK']}")
    sys.modules["__main__"] = module
    exec(code, vars(module))


def _make_report(error: BaseException, rank: int) -> Report:
    echoes = (RankFailure, KeyboardInterrupt)
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else 1
        text = f"Rank {rank} exited with code {code}." if code is error.code else str(error.code)
        return Report(time.time(), isinstance(error.__context__, echoes), code, text, text)

    trace = traceback.TracebackException.from_exception(error)
    ours = isinstance(error, ShoalError)
    # The launch is not the user's code, and our own errors say all in their message.
    hidden = (__file__, *([_PACKAGE, contextlib.__file__] if ours else []))
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(hidden)]
    summary = "".join(trace.format_exception_only()).strip()
    text = str(error) if ours and not trace.stack else "".join(trace.format()).strip()
    is_echo = isinstance(error, echoes) or (isinstance(error, ShoalError) and error.is_from_peer)
    return Report(time.time(), is_echo, 1, summary, text, has_traceback=bool(trace.stack))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
