"""Shoal's logger. A script configures it as any other, and a command with `log_to_stderr`."""

import logging
import warnings

log = logging.getLogger("shoal")


def log_to_stderr() -> None:
    """Logs Python's warnings too, without the source lines that a command's user has no use for."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("shoal: %(message)s"))
    log.handlers, log.propagate = [handler], False
    warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
