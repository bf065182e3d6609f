"""Uncompressed caches in files: ours, and those that other programs save. `io.py` is the way in."""
