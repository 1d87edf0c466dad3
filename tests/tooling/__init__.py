"""Tests of the tool that generates the runtime."""
