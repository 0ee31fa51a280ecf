"""The kernels compiled for baseline."""
