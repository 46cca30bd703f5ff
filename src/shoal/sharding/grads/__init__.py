"""Takes gradients from autograd, and decides the order in which they are summed."""
