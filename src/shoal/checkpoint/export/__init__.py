"""Writes a checkpoint or a live model for other tools: as a Hugging Face folder, or for DCP."""
