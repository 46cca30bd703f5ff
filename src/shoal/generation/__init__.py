"""Text generation for `Engine.generate`. It may import `data` and the folders below that."""
