"""The kernels. Nothing here is public: choose a back end with `backend=`."""

__all__: list[str] = []
