"""Parameters: initial values, precision, resharding and edits. May import `layout`."""
