"""Tests of `branches`."""
