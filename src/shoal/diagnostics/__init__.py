"""`shoal doctor`, `shoal selftest` and `shoal config`. May import all but `cli` and `recipes`."""
