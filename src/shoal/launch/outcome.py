"""Says how a host's ranks ended, from their exit codes and reports."""

import signal
from dataclasses import dataclass

from shoal._utils.formatting import describe_ranks
from shoal.launch.rank_main import Report


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    explanation: str = ""


def explain_stop(number: signal.Signals, reports: dict[int, Report]) -> Outcome:
    """A rank's own clean-up, such as a last save, may have failed meanwhile."""
    code, ending = 128 + number, f"Stopped by {number.name}."
    failures = {rank: report for rank, report in reports.items() if report.exit_code != code}
    failure = _first_error(failures, with_echoes=False)
    return Outcome(code, f"{failure.explanation}\n{ending}" if failure else ending)


def explain_failure(exit_codes: dict[int, int], reports: dict[int, Report]) -> Outcome:
    """Finds the cause among the failures. Most of them are only its echoes."""
    silent = {rank: code for rank, code in exit_codes.items() if code and rank not in reports}
    cause = _first_error(reports, with_echoes=not silent)
    if not silent:
        return cause or Outcome(1, "A rank on another host has failed.")
    rank, code = next(iter(silent.items()))
    if code > 0:
        ending = f"Rank {rank} exited with code {code}."
    else:
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        hint = " The kernel does that when memory runs out." if name == "SIGKILL" else ""
        ending, code = f"Rank {rank} was killed by {name}.{hint}", 128 - code
    # A death leaves no time behind, so we cannot tell which of the two came first.
    return Outcome(code, f"{cause.explanation}\n{ending}" if cause else ending)


def _first_error(reports: dict[int, Report], with_echoes: bool) -> Outcome | None:
    candidates = [report for report in reports.values() if with_echoes or not report.is_echo]
    if not candidates:
        return None
    first = min(candidates, key=lambda report: (report.is_echo, report.time))
    if first.is_echo or not first.has_traceback:
        return Outcome(first.exit_code, first.text)
    alike = describe_ranks(
        rank for rank, other in reports.items() if other.summary == first.summary
    )
    return Outcome(first.exit_code, f"{alike.capitalize()} failed:\n{first.text}")
