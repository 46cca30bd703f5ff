"""`shoal selftest`. Each rank is a *supervisor*, which runs the *checks* in a *worker* process."""
