"""Warnings, as a command shows them: its user has no use for our source lines."""

import sys
import warnings


def show_warnings_as_notes() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"note: {message}", file=sys.stderr)
