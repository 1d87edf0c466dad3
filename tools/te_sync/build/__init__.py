"""Turn the inputs into the generated files, in memory, and check the result."""
