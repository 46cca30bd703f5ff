"""For maintainers. None of it is in the wheel."""
