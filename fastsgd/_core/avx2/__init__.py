"""The kernels compiled for avx2."""
