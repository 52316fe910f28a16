"""Any PyTorch module as a JAX classifier. A graph, once exported, runs without PyTorch."""
