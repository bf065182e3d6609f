"""Measures what compression costs in answer quality."""
