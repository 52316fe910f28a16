"""Proofs of robustness: lower bounds, where an attack gives upper ones."""
