"""Codecs, the entropy coder beneath them, and the frames and files that hold their output."""
