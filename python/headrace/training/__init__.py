"""Training with parameters, gradients and optimizer state divided among ranks."""
