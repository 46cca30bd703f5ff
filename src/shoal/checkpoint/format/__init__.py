"""The files of a checkpoint, the commit protocol, and what every reader returns."""
