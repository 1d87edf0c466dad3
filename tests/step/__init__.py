"""Tests of `graph_step`."""
