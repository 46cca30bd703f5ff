"""A parameter's life under an engine: its first values, its precision and edits to it."""
