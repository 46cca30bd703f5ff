"""`shoal selftest`"""

from pathlib import Path
from typing import Annotated

import typer

from shoal.cli.common import Address, Hosts, finish, ranks_option


def selftest(
    ranks: Annotated[int | None, ranks_option("one for each GPU, or 2")] = None,
    hosts: Hosts = None,
    address: Address = None,
    output: Annotated[
        Path, typer.Option(help="Folder for the report. In a multi-node job, use a shared one.")
    ] = Path("shoal-selftest"),
) -> None:
    """Test collectives, training and checkpoints on this host or cluster, and write a report."""
    from shoal.diagnostics.selftest.launcher import start

    finish(start(output, ranks, hosts, address))
