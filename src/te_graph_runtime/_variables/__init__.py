"""Find the variables that a function's Python uses, and guard them."""
