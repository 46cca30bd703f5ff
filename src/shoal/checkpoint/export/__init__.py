"""What `shoal checkpoint` does. Each task runs in one process, with no model and no job."""
