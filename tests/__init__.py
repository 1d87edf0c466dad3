"""Tests by job. The packages share the helpers here, and never import each other."""
