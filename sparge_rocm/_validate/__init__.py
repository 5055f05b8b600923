"""From a public function's arguments to a problem."""

from sparge_rocm._validate.attn import Request, parse
from sparge_rocm._validate.settings import WindowSize

__all__ = ["Request", "WindowSize", "parse"]
