"""`shoal run`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from shoal._utils.imports import import_quickly
from shoal.cli.common import (
    Address,
    Hosts,
    MinHosts,
    Restarts,
    Survive,
    Threads,
    finish,
    ranks_option,
)
from shoal.errors import ConfigError


def run(
    script: Annotated[str, typer.Argument(help="The Python script that every rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to the script.")] = None,
    ranks: Annotated[int | None, ranks_option("one for each GPU")] = None,
    threads: Threads = None,
    hosts: Hosts = None,
    address: Address = None,
    survive: Survive = False,
    restarts: Restarts = None,
    min_hosts: MinHosts = None,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="Run SCRIPT as a module, like python -m.")
    ] = False,
    adopt: Annotated[
        bool,
        typer.Option(
            "--adopt",
            help="Run a script for DDP, FSDP2, DeepSpeed or the Trainer on Shoal, as it is.",
        ),
    ] = False,
    strict_mkl: Annotated[
        bool,
        typer.Option(
            "--strict-mkl", help="Make MKL deterministic on any number of threads (MKL_CBWR)."
        ),
    ] = False,
    pass_local_rank: Annotated[
        bool, typer.Option("--pass-local-rank", help="Pass --local_rank=N, as deepspeed does.")
    ] = False,
) -> None:
    """Run a script on several ranks, each with its own cores or GPU."""
    if not module and not Path(script).is_file():
        raise ConfigError(f"There is no script at {script}. Usage: shoal run -n 2 train.py")
    if survive and adopt:
        raise ConfigError(
            "--survive repeats a lost rank's micro-batches, so it needs a script whose loop is "
            "over engine.batches(). With --adopt, use --max-restarts."
        )
    import_quickly("shoal.launch.launcher")
    from shoal.launch.launcher import launch, ranks_for_gpus
    from shoal.launch.rendezvous import Rendezvous

    rendezvous = Rendezvous(hosts, address, restarts, min_hosts, survive)
    if not (ranks := ranks or ranks_for_gpus(rendezvous)):
        raise ConfigError("This host has no GPU, so give the number of ranks, as in -n 2.")
    options: dict[str, Any] = {"is_module": module, "threads": threads, "adopts": adopt}
    options |= {"strict_mkl": strict_mkl, "pass_local_rank": pass_local_rank}
    finish(launch(script, arguments or [], ranks, rendezvous, **options))
