"""What `shoal train` and `shoal generate` do. It may import every folder but `cli`."""
