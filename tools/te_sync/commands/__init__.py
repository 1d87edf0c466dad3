"""The commands of ``tools/sync.py``, and the reports that they print."""
