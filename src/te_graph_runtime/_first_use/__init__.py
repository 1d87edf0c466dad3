"""Capture the parts of a model as its real calls come, which is what `graph_model` does."""
