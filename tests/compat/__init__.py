"""Transformer Engine, present or absent."""
