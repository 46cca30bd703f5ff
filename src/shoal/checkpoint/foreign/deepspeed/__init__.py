"""Reads DeepSpeed's checkpoints: ZeRO's stages 0 to 3, pipelines, MoE and the universal kind."""

from shoal.checkpoint.foreign.deepspeed.reader import matches, read
from shoal.checkpoint.foreign.deepspeed.tags import find_latest, list_steps
from shoal.checkpoint.foreign.deepspeed.universal import UniversalFiles, is_universal

__all__ = ["UniversalFiles", "find_latest", "is_universal", "list_steps", "matches", "read"]
