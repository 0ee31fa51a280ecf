"""The kernels compiled for avx512."""
