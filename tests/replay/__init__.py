"""Replayed passes, their outputs and their gradients."""
