"""The `torch.library` ops. Kernels run inside them, out of `torch.compile`'s sight."""
