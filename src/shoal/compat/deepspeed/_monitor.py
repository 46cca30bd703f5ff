"""The config's monitors: TensorBoard, CSV files and Weights & Biases. Only rank 0 writes."""

import csv
import importlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from shoal.compat.deepspeed.config.settings import Settings

Event = tuple[str, float, int]  # A name, a value, and the number of samples so far.
Writer = Callable[[list[Event]], None]


class Monitor:
    def __init__(self, settings: Settings, rank: int) -> None:
        openers = {"tensorboard": _open_tensorboard, "csv_monitor": _open_csv, "wandb": _open_wandb}
        names = [name for name in openers if settings[f"{name}.enabled"]]
        self.enabled = bool(names)
        self._writers = [openers[name](settings) for name in names if rank == 0]

    def write_events(self, event_list: Iterable[Event]) -> None:
        events = [(name, float(value), step) for name, value, step in event_list if self._writers]
        for write in self._writers:
            write(events)


def _open_tensorboard(settings: Settings) -> Writer:
    _require(settings, "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    board = SummaryWriter(str(_make_folder(settings, "tensorboard")))

    def write(events: list[Event]) -> None:
        for event in events:
            board.add_scalar(*event)
        board.flush()

    return write


def _open_csv(settings: Settings) -> Writer:
    return partial(_append_rows, _make_folder(settings, "csv_monitor"))


def _append_rows(folder: Path, events: list[Event]) -> None:
    """Each name has a file, in DeepSpeed's layout."""
    for name, value, step in events:
        with (folder / f"{name.replace('/', '_').replace(' ', '_')}.csv").open(
            "a", newline=""
        ) as file:
            header = [] if file.tell() else [["step", name.rpartition("/")[2]]]
            csv.writer(file).writerows([*header, [step, value]])


def _open_wandb(settings: Settings) -> Writer:
    wandb = _require(settings, "wandb")
    project, group, team = (settings[f"wandb.{key}"] for key in ("project", "group", "team"))
    run = wandb.init(project=project or None, group=group or None, entity=team or None)

    def write(events: list[Event]) -> None:
        for name, value, step in events:
            run.log({name: value}, step=step)

    return write


def _require(settings: Settings, package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        problem = f"is true, which needs the package {package}. Install it, or turn that off."
        raise settings.error(f"{package}.enabled", problem) from None


def _make_folder(settings: Settings, section: str) -> Path:
    folder = Path(settings[f"{section}.output_path"], settings[f"{section}.job_name"])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise settings.error(f"{section}.output_path", f"is unusable: {error}.") from None
    return folder
