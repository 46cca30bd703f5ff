"""Where weights and gradients live, and how they get there."""
