"""Generates text with the weights that are being trained."""
