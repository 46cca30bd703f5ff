"""Shoal's checkpoint files, the commit protocol, and the `Checkpoint` that every reader returns."""
