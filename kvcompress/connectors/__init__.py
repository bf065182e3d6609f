"""Adapters between inference engines and the neutral cache."""
