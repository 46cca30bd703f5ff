"""Options and helpers that several commands share."""

import importlib.util
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from shoal._utils.logs import log
from shoal.errors import ConfigError

if TYPE_CHECKING:
    from shoal.launch.outcome import Outcome

Threads = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=4096,
        show_default="the rank's share of the cores",
        help="Threads per rank. Keep it fixed for deterministic results on any number of ranks.",
    ),
]
Hosts = Annotated[
    int | None,
    typer.Option(
        min=1,
        show_default="1, or as Slurm or MPI says",
        help="Number of hosts (nodes) in a multi-node job. Run the same command on each.",
    ),
]
Address = Annotated[
    str | None,
    typer.Option("--rendezvous", metavar="HOST[:PORT]", help="Address of the first host (node)."),
]
Restarts = Annotated[
    int | None,
    typer.Option(
        "--max-restarts",
        min=0,
        show_default="0, or 3 with --survive",
        help="How many times to restart after a failure. With --survive, also each lost rank.",
    ),
]
Survive = Annotated[
    bool, typer.Option("--survive", help="If a rank or host is lost, go on with the others.")
]
MinHosts = Annotated[
    int | None, typer.Option(min=1, show_default="1", help="Fewest hosts to restart with.")
]


def ranks_option(default: str) -> Any:
    text = "Number of ranks (processes) on this host."
    return typer.Option("-n", "--ranks", min=1, max=1024, help=text, show_default=default)


def finish(outcome: "Outcome") -> NoReturn:
    if outcome.explanation:
        log.error(outcome.explanation)
    raise typer.Exit(outcome.exit_code)


def require_extra(extra: str, packages: list[str]) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ConfigError(
                f"This needs {package}. In Shoal's folder, run: pip install '.[{extra}]'"
            )
