"""Reads DeepSpeed's configs, and says what becomes of each key."""
