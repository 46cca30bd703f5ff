"""Writes the workflows and the easyconfig from versions.toml."""
