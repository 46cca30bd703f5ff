"""Imports of modules that load torch or Transformers."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """Without the garbage collector, which would search all their new objects again and again."""
    if name in sys.modules:
        return import_module(name)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():  # This puts them in the oldest generation, unsearched.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
