"""Keeps a model's buffers, such as batch norm statistics, the same on all ranks."""
