"""The portable kernels that gather the keys of a `KeyIndex` into full tiles."""
