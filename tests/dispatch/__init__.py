"""The choice between a graph, eager and an error."""
