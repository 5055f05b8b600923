"""What can go wrong on the way from a spec to a code object."""


class BuildError(RuntimeError):
    """A kernel could not be built. The first line of the message says why."""


class ToolchainError(BuildError):
    """A part of the toolchain is missing and could not be fetched."""
