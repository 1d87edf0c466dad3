"""Warm-up and capture."""
