"""Checks that a module and its settings are still what a graph has baked in."""
