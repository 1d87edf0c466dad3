"""Captured graphs, their frozen records, and the rules for the memory that they share."""
