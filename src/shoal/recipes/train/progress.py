"""Shows and records a run as it goes: a progress bar, `metrics.jsonl` and TensorBoard."""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from shoal.engine import StepStats

_LOG_SECONDS = 10  # Between lines, where there is no terminal to draw a bar on.


class _Console(Console):
    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        """Rich would exit. But Ctrl-C also ends a pipeline's `tee`, before the run has saved."""
        with suppress(SystemExit):
            super().on_broken_pipe()


def say(text: str | Text) -> None:
    with suppress(OSError):
        _Console().print(text)


@contextmanager
def showing_tokenisation(name: str) -> Iterator[Callable[[float, int], None]]:
    """Yields what to call with the share that is done and the tokens so far."""
    console, started = _Console(), time.monotonic()
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    # It has no thread of its own, as the workers are forked.
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task, shown = bar.add_task("", total=1), started

    def show(share: float, tokens: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown > (_LOG_SECONDS if bar.disable else 0.2) and share:
            left, shown = timedelta(seconds=round((now - started) * (1 - share) / share)), now
            status = f"Tokenising {name}: {share:.0%}  {tokens:,} tokens  {left} left"
            bar.update(task, completed=share, description=status, refresh=True)
            if bar.disable:
                say(status)

    with bar if console.is_terminal else nullcontext():
        yield show


class Recorder:
    def __init__(self, first: int, steps: int, metrics: Path, bar: Progress, board: Any) -> None:
        self._first, self._steps = first, steps
        self._metrics, self._bar, self._board = metrics, bar, board
        self._task = bar.add_task("", total=steps, completed=first)
        self._started, self._logged = time.monotonic(), -math.inf
        self._for_next_line: dict[str, float] = {}
        self._unwritten = b""

    def record_start(self, held_out: Mapping[str, float]) -> None:
        with suppress(OSError):
            self._bar.console.print(f"before training: held-out {_summarise(held_out, 'eval_', 4)}")
        self._for_next_line = {f"initial_{name}": value for name, value in held_out.items()}
        self._started = time.monotonic()
        for name, value in held_out.items() if self._board else ():
            self._board.add_scalar(name, value, 0)

    def record_step(
        self, stats: StepStats, tokens: float, seconds: float, metrics: Mapping[str, float]
    ) -> None:
        scalars = {
            "loss": stats.loss,
            "grad_norm": stats.grad_norm,
            "lr": stats.lr,
            "tokens": round(tokens),
            "tokens_per_second": tokens / seconds,
            **metrics,
        }
        numbers = scalars | self._for_next_line
        line = {k: v if math.isfinite(v) else None for k, v in numbers.items()}  # JSON has no NaN.
        self._for_next_line = {}
        text = json.dumps({"step": stats.step, **line, "skipped": stats.skipped})
        self._unwritten += f"{text}\n".encode()
        # A full disk must not end the run here. The next save fails too, and uses a fallback.
        with suppress(OSError):
            self.write_lines()
        with suppress(OSError):
            self._show(stats, scalars)
        with suppress(OSError):
            for name, value in scalars.items() if self._board else ():
                self._board.add_scalar(name, value, stats.step)

    def write_lines(self) -> None:
        """What cannot be written is kept for the next call."""
        with self._metrics.open("ab", buffering=0) as file:
            while self._unwritten:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]

    def _show(self, stats: StepStats, scalars: Mapping[str, float]) -> None:
        now = time.monotonic()
        pace = (now - self._started) / (stats.step - self._first)
        left = timedelta(seconds=round(pace * (self._steps - stats.step)))
        speed = scalars["tokens_per_second"]
        status = f"{_summarise(scalars, '', 3)}  {speed:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=stats.step, description=status)
        where = f"step {stats.step}/{self._steps}"
        if self._bar.disable and (now - self._logged > _LOG_SECONDS or stats.step == self._steps):
            self._logged = now
            self._bar.console.print(f"{where}: {status}")
        if "eval_loss" in scalars:
            self._bar.console.print(f"{where}: held-out {_summarise(scalars, 'eval_', 4)}")


def _summarise(scalars: Mapping[str, float], prefix: str, digits: int) -> str:
    names = ["reward"] if f"{prefix}reward" in scalars else ["loss", "accuracy"]
    found = [(name, scalars[prefix + name]) for name in names if prefix + name in scalars]
    return "  ".join(f"{name} {value:.{digits}f}" for name, value in found)


@contextmanager
def open_recorder(
    first: int, steps: int, metrics: Path, tensorboard: Path | None
) -> Iterator[Recorder]:
    """Opens the logs of a run that has done `first` steps, and drops entries of later steps."""
    with metrics.open("a") as file:
        file.truncate(_length_through(first, metrics))
    console, board = _Console(), None
    columns = (MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2)
    if tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        board = SummaryWriter(str(tensorboard), purge_step=first + 1 if first else None)
    try:
        with suppress(OSError):
            bar.start()
        yield Recorder(first, steps, metrics, bar, board)
    finally:
        with suppress(OSError):  # A terminal that has closed must not cost the run its model.
            bar.stop()
        try:
            if board:
                board.close()
        except OSError as error:
            warnings.warn(f"TensorBoard's log is incomplete: {error.strerror}.", stacklevel=1)


def _length_through(step: int, metrics: Path) -> int:
    """The bytes of the complete lines up to `step`. A crash may have cut the last line short."""
    length = 0
    with metrics.open("rb") as lines, suppress(ValueError, LookupError, TypeError):
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            length += len(line)
    return length
