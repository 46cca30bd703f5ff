"""Writes an engine's state as a checkpoint, from all ranks."""
