"""Starts the self-test's ranks. If torch cannot be imported, it writes a report that says so."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from shoal.diagnostics.selftest.report import FILES, CheckResult, Report, RunResult, check_host
from shoal.errors import ConfigError
from shoal.launch.outcome import Outcome

_RANK_MODULE = "shoal.diagnostics.selftest.supervisor"


def start(output: Path, ranks: int | None, hosts: int | None, address: str | None) -> Outcome:
    _prepare(output)
    if error := _torch_import_error():
        host, environment = check_host()
        failure = CheckResult("import torch", [RunResult("failed", error)])
        Report([CheckResult("environment", [environment]), failure], [host], 0).publish(output)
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
    return launch(_RANK_MODULE, [str(output)], ranks, rendezvous, is_module=True)


def _prepare(output: Path) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
        for name in FILES:  # An earlier run's report must not be mistaken for this one's.
            (output / name).unlink(missing_ok=True)
    except OSError as error:
        message = f"Cannot write to {output}: {error.strerror}. Choose another --output."
        raise ConfigError(message) from None


def _torch_import_error() -> str | None:
    """Imports torch in a subprocess, since a truncated library would crash this process."""
    command = [sys.executable, "-P", "-c", "import torch, shoal._native"]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    except subprocess.TimeoutExpired as error:
        return f"It did not end within {error.timeout:g} s."
    last_line = run.stderr.strip().rpartition("\n")[2]
    return (last_line or f"Exit code {run.returncode}.") if run.returncode else None
