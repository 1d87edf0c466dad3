"""Steps with their collectives, on real ranks."""
