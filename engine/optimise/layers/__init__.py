"""Forms of convolution and pooling that XLA runs faster on a CPU, and in one case on a GPU."""
