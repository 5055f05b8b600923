"""Kernel instances, and the toolchain and cache that turn them into code objects."""
