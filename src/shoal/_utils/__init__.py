"""Helpers with no knowledge of training: torch's private names, formatting and logging."""
