"""Change what plans are made from, without letting the cache carry any in or out."""

import contextlib
from unittest import mock

from sparge_rocm.backends import dispatch


@contextlib.contextmanager
def planning_afresh():
    dispatch.plan_slot.cache_clear()
    try:
        yield
    finally:
        dispatch.plan_slot.cache_clear()


@contextlib.contextmanager
def without_hopper_kernels():
    portable = {
        operation: tuple(row for row in rows if ".sm90." not in row.module)
        for operation, rows in dispatch.KERNELS.items()
    }
    with planning_afresh(), mock.patch.dict(dispatch.KERNELS, portable):
        yield
