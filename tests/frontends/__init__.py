"""Whole models and pipelines."""
