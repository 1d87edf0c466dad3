"""Rewire a captured graph so that kernels which share no memory run side by side."""
