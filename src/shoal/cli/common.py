"""What the commands that start ranks have in common."""

import importlib.util
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from shoal._utils.logs import log
from shoal.errors import ConfigError

if TYPE_CHECKING:
    from shoal.launch.outcome import Outcome

MOST_RANKS = 1024

Threads = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=4096,
        show_default="its share of the cores",
        help="Threads per rank. Fix it to get the same bits on another number of ranks.",
    ),
]
Hosts = Annotated[
    int | None,
    typer.Option(
        min=1,
        show_default="1, or the tasks of Slurm or MPI",
        help="How many hosts run this same command.",
    ),
]
Address = Annotated[
    str | None,
    typer.Option("--rendezvous", metavar="HOST[:PORT]", help="The address of the first host."),
]
Restarts = Annotated[
    int,
    typer.Option("--max-restarts", min=0, help="How often to start the ranks anew if one fails."),
]
MinHosts = Annotated[
    int | None, typer.Option(min=1, show_default="1", help="The fewest hosts to restart with.")
]


def ranks_option(default: str) -> Any:
    return typer.Option(
        "-n", "--ranks", min=1, max=MOST_RANKS, help="Ranks on this host.", show_default=default
    )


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
