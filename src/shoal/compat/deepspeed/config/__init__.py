"""Reads and validates DeepSpeed configs, and translates them for the engine. See settings.py."""
