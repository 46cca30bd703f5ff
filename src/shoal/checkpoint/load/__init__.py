"""Matches a checkpoint to an engine, and copies it into each rank's shards."""
