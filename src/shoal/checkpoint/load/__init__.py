"""Matches a snapshot to an engine, and copies it into the shards."""
