"""The transform codec: Fisher-weighted principal components, one step size, and entropy coding."""
