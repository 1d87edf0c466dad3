"""Memory pools and streams."""
