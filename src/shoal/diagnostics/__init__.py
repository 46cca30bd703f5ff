"""`shoal doctor`, `selftest`, `config` and `plan`. May import all but `cli` and `recipes`."""
