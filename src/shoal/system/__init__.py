"""What this host offers, and what is installed on it. Nothing here imports torch."""
