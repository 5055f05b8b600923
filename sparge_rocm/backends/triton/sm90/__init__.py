"""Gluon kernels for NVIDIA's Hopper. Only the kernel table names this package."""
