"""Whether a graph still does what its forward would."""
