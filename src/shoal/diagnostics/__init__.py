"""`shoal doctor`, `shoal selftest` and `shoal config`."""
