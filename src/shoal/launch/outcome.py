"""A launch's exit code and explanation, derived from its ranks' exit codes and error reports."""

import re
import signal
from dataclasses import dataclass

from shoal._utils.formatting import describe_ranks
from shoal.launch.rank_main import ErrorReport

# An error's summary begins with its type. Torch has no type for a failure on the CPU.
_OUT_OF_MEMORY = re.compile(
    r"torch\.OutOfMemoryError|MemoryError|RuntimeError: .*DefaultCPUAllocator: (can't|not enough)"
)
_PLAN = "`shoal plan` ranks the layouts that fit."


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    explanation: str = ""
    is_out_of_memory: bool = False


def explain_stop(number: signal.Signals, reports: dict[int, ErrorReport]) -> Outcome:
    """Includes any error from a rank's clean-up, such as a final checkpoint that failed."""
    code, summary = 128 + number, f"Stopped by {number.name}."
    failures = {rank: report for rank, report in reports.items() if report.exit_code != code}
    failure = _first_error(failures, allow_secondary=False)
    return Outcome(code, f"{failure.explanation}\n{summary}" if failure else summary)


def explain_failure(exit_codes: dict[int, int], reports: dict[int, ErrorReport]) -> Outcome:
    """Finds the root cause among the failures, most of which only follow from it."""
    unreported = {rank: code for rank, code in exit_codes.items() if code and rank not in reports}
    cause = _first_error(reports, allow_secondary=not unreported)
    if not unreported:
        return cause or Outcome(1, "A rank on another host has failed.")
    rank, code = next(iter(unreported.items()))
    is_killed = code == -signal.SIGKILL
    if code > 0:
        summary = f"Rank {rank} exited with code {code}."
    else:
        hint = f" The kernel does that when memory runs out. {_PLAN}" if is_killed else ""
        summary, code = f"Rank {rank} was killed by {name_signal(-code)}.{hint}", 128 - code
    # A killed rank leaves no timestamp, so we cannot tell which failure came first.
    return Outcome(code, f"{cause.explanation}\n{summary}" if cause else summary, is_killed)


def name_signal(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _first_error(reports: dict[int, ErrorReport], allow_secondary: bool) -> Outcome | None:
    first = min(reports.values(), key=lambda each: (each.is_secondary, each.time), default=None)
    if not first or (first.is_secondary and not allow_secondary):
        return None
    if first.is_secondary or not first.has_traceback:
        return Outcome(first.exit_code, first.text)
    ranks = [rank for rank, report in reports.items() if report.summary == first.summary]
    text = f"{describe_ranks(ranks).capitalize()} failed:\n{first.text}"
    if _OUT_OF_MEMORY.match(first.summary):
        return Outcome(first.exit_code, f"{text}\n{_PLAN}", is_out_of_memory=True)
    return Outcome(first.exit_code, text)
