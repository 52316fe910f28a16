"""PyTorch operations in JAX, under their ATen names and with their arguments in the same order."""
