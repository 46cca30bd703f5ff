"""Shoal's logger. A script configures it like any other; commands call `log_to_stderr`."""

import inspect
import logging
import sys
import warnings

log = logging.getLogger("shoal")


def script_level() -> int:
    """The `stacklevel` at which the caller's warning names the line that has called Shoal."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("shoal.", "contextlib")):
        frame, level = frame.f_back, level + 1
    return level


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # A progress bar replaces it, to print above itself.
        super().emit(record)


def log_to_stderr() -> None:
    """Also logs Python's warnings, without their source lines."""
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("shoal: %(message)s"))
    log.handlers, log.propagate = [handler], False
    warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
