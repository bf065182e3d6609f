"""Calibration of the transform codec on a Transformers model."""
