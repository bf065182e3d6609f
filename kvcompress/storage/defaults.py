"""Defaults that the store shares with the connectors."""

TIMEOUT = 1.0  # seconds
QUEUE_SIZE = 10**9
# A profile's matrices for one direction go to a GPU only up to this size. Beyond it, the host multiplies.
DEVICE_MEMORY = 10**9
