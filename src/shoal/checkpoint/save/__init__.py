"""Writes an engine's state, from all ranks."""
