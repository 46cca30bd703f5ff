"""Shoal's logger. A script configures it like any other; commands call `log_to_stderr`."""

import logging
import warnings

log = logging.getLogger("shoal")


def log_to_stderr() -> None:
    """Also logs Python's warnings, without their source lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("shoal: %(message)s"))
    log.handlers, log.propagate = [handler], False
    warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
