"""Flax networks, for NHWC images."""
