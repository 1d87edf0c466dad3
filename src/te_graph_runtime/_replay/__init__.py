"""Run a record's graphs for a real call. Nothing here captures."""
