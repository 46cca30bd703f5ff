"""Keeps buffers, such as batch norm statistics, equal on all ranks. May import `grads`."""
