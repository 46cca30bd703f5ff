"""Starts and restarts ranks under torchrun's agent. It knows nothing of what they run."""
