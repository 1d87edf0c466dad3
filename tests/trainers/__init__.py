"""`graph_trainer`, against the same run without it."""
