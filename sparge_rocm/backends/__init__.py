"""The kernels behind `attn`. Nothing here is public: choose one with `backend=`."""

__all__: list[str] = []
