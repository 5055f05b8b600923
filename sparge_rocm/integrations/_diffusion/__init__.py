"""The patch on a diffusion transformer, on one device or several, and the comparison with dense."""
