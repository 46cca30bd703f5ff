"""Captures gradients from autograd, and orders their sums. May import `placement` and below."""
