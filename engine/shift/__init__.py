"""Accuracy under natural shift, where no one attacks."""
