"""Helpers that know nothing of training. Of Shoal, they import only `job` and `errors`."""
