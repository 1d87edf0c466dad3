"""Describing and exporting graphs."""
