"""Say once, through `logging`, that a call took a slower path."""

import logging

_logger = logging.getLogger("sparge_rocm")
_said: set[str] = set()


def once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        _logger.warning("sparge_rocm: %s", message)


# torch.compile then runs it while tracing. This is what torch.compiler.assume_constant_result
# sets, without the seconds that it takes to import the compiler.
once._dynamo_marked_constant = True  # type: ignore[attr-defined]
