"""The entry point of each rank of `shoal run`: it binds to its cores and runs the program.

The launcher and its ranks communicate through one folder. It holds the launch plan, and an error
report from each rank that failed, so that the launcher can show the root cause once.
"""

import contextlib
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
from shoal._utils.imports import import_quickly
from shoal.errors import ConfigError, RankFailure, ShoalError
from shoal.system import membership, platform

TORCHRUN_SIGNALS = "TORCHELASTIC_SIGNALS_TO_HANDLE"
_REPORT_BYTES = 1 << 14
_PACKAGE = os.path.dirname(shoal.__file__) + os.sep


@dataclass(frozen=True)
class LaunchPlan:
    program: str
    is_module: bool
    arguments: list[str]
    cpus: list[list[int]]  # By local rank.
    environment: dict[str, str]
    launcher_pid: int
    first_local_rank: int  # It is above 0 if a scheduler starts several launchers on a host.
    pass_local_rank: bool
    adopts: bool
    agent_address: str = ""  # Under --survive.

    def write(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class ErrorReport:
    time: float
    is_secondary: bool  # It follows from Ctrl-C, or from another rank's failure.
    exit_code: int
    summary: str  # Equal on ranks that failed in the same way.
    text: str
    has_traceback: bool = False

    @staticmethod
    def reserve(folder: Path, rank: int) -> None:
        """Allocates the file in advance, since a full disk is a common cause of failure."""
        with contextlib.suppress(OSError):
            (folder / f"{rank}.partial").write_bytes(b" " * _REPORT_BYTES)

    def write(self, folder: Path, rank: int) -> bool:
        """Returns whether it succeeded."""
        partial = folder / f"{rank}.partial"
        try:
            with partial.open("r+") as file:
                file.write(json.dumps(asdict(self)))
            partial.replace(folder / f"{rank}.report")
        except OSError:
            return False
        return True

    @staticmethod
    def read(folder: Path, rank: int) -> "ErrorReport | None":
        try:
            return ErrorReport(**json.loads((folder / f"{rank}.report").read_text()))
        except FileNotFoundError:
            return None

    @staticmethod
    def clear(folder: Path) -> None:
        for path in folder.glob("*.report"):
            path.unlink()


def main(folder: Path) -> None:
    plan = LaunchPlan(**json.loads((folder / "plan.json").read_text()))
    _set_up_process(plan)
    pid, slot = os.getpid(), int(os.environ["RANK"])  # Under --survive, the rank itself changes.
    ErrorReport.reserve(folder, slot)
    if plan.agent_address:
        membership.start(folder, plan.agent_address, slot)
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
        report = _make_report(error, int(os.environ["RANK"]) if plan.agent_address else slot)
        if not report.write(folder, slot):
            raise  # The launcher cannot show it, so Python does.
        if isinstance(error, SystemExit):
            sys.exit(report.exit_code)  # Without its message, which the launcher shows.
        reported.append(error)
        raise


def _set_up_process(plan: LaunchPlan) -> None:
    platform.die_with_parent()
    if os.getppid() != plan.launcher_pid:
        sys.exit("The launcher has ended.")
    # A launcher that a shell started in the background passes on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    platform.bind_to_cpus(plan.cpus[int(os.environ["LOCAL_RANK"])])
    os.environ.update(plan.environment)
    os.environ.pop(TORCHRUN_SIGNALS, None)  # It was for our agent, not for one that we start.
    os.environ["LOCAL_RANK"] = str(plan.first_local_rank + int(os.environ["LOCAL_RANK"]))
    for stream in (sys.stdout, sys.stderr):
        # With line buffering, the ranks' output is neither delayed nor mixed within a line.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def _run_as_main(plan: LaunchPlan) -> None:
    """Runs the program as `python` does. `runpy` removes `__main__` before exit handlers run."""
    if plan.adopts:
        from shoal.compat import adopt  # It imports torch.

        adopt.install()
    if plan.is_module:
        if not (is_ours := plan.program.startswith("shoal.")):
            sys.path.insert(0, os.getcwd())
        spec = importlib.util.find_spec(plan.program)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{plan.program}.__main__")
        get_code = getattr(spec and spec.loader, "get_code", None)
        if not spec or not get_code:
            raise ConfigError(f"There is no module {plan.program} that can be run.")
        if is_ours:
            import_quickly(spec.name)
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


def _make_report(error: BaseException, rank: int) -> ErrorReport:
    secondary = (RankFailure, KeyboardInterrupt)
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else 1
        text = f"Rank {rank} exited with code {code}." if code is error.code else str(error.code)
        return ErrorReport(time.time(), isinstance(error.__context__, secondary), code, text, text)

    trace = traceback.TracebackException.from_exception(error)
    is_ours = isinstance(error, ShoalError)
    # Hide this file's frames, and all of Shoal's for its own errors, whose messages suffice.
    hidden = (__file__, *([_PACKAGE, contextlib.__file__] if is_ours else []))
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(hidden)]
    summary = "".join(trace.format_exception_only()).strip()
    text = str(error) if is_ours and not trace.stack else "".join(trace.format()).strip()
    is_secondary = isinstance(error, secondary) or getattr(error, "is_from_peer", False)
    return ErrorReport(time.time(), is_secondary, 1, summary, text, has_traceback=bool(trace.stack))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
