"""The portable kernels over a `BlockLut`."""
