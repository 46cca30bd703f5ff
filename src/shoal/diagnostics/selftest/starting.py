"""Starts the self-test's ranks. If even that cannot be done, it still leaves a report."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from shoal.diagnostics.selftest.report import FILES, Attempt, Result, publish
from shoal.diagnostics.selftest.survey import survey_host
from shoal.errors import ConfigError
from shoal.launch.outcome import Outcome

_RANK = "shoal.diagnostics.selftest.supervisor"


def start(output: Path, ranks: int | None, hosts: int | None, address: str | None) -> Outcome:
    _prepare(output)
    if problem := _try_torch():
        host, environment = survey_host()
        publish(
            [Result("environment", [environment]), Result("import torch", [problem])],
            [host],
            0,
            output,
        )
        return Outcome(1)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if ranks or hosts or address:
            raise ConfigError("A launcher has started the ranks, so leave out -n and --hosts.")
        from shoal.diagnostics.selftest.supervisor import main

        return Outcome(main(output))
    from shoal.launch.launcher import launch, ranks_for_gpus
    from shoal.launch.rendezvous import Rendezvous

    rendezvous = Rendezvous(hosts, address)
    ranks = ranks or ranks_for_gpus(rendezvous) or 2
    return launch(_RANK, [str(output)], ranks, rendezvous, is_module=True)


def _prepare(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
        for name in FILES:  # An earlier success must not pass for this run's.
            (output / name).unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {output}: {error.strerror}. Choose another --output."
        ) from None


def _try_torch() -> Attempt | None:
    """In another process, as a truncated library would crash this one."""
    command = [sys.executable, "-P", "-c", "import torch, shoal._native"]
    try:
        trial = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=300
        )
    except subprocess.TimeoutExpired as error:
        return Attempt("failed", f"It did not end within {error.timeout:g} s.")
    last_line = trial.stderr.strip().rpartition("\n")[2]
    return (
        Attempt("failed", last_line or f"Exit code {trial.returncode}.")
        if trial.returncode
        else None
    )
