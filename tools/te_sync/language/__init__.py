"""The patch language: find places in a Python file by structure, and edit them."""
