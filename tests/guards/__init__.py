"""Whether a call is the one that was captured."""
