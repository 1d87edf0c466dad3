"""graph_model, and graph_layers with no run."""
