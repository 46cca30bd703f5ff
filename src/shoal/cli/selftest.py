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
        Path, typer.Option(help="The folder for the report. All hosts should see it.")
    ] = Path("shoal-selftest"),
) -> None:
    """Check collectives, training and checkpoints here, and write a report for a ticket."""
    from shoal.diagnostics.selftest.starting import start

    finish(start(output, ranks, hosts, address))
