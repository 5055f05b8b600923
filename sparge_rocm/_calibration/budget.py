"""The errors that calibration allows, and the quantiles of the rows' errors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparge_rocm._core import checks
from sparge_rocm._core.util import row_errors

ROW_QUANTILE = 0.99

REPORTED_QUANTILES = (0.5, ROW_QUANTILE, 1.0)


class Budget(NamedTuple):
    """Limits on each head of each sample. The fields are `calibrate`'s arguments."""

    max_l1: float
    max_row_l1: float | None = None
    row_quantile: float = ROW_QUANTILE

    @classmethod
    def checked(cls, max_l1: float, max_row_l1: float | None, row_quantile: float) -> "Budget":
        quantile = checks.number("row_quantile", row_quantile, 0.0, 1.0)
        if max_row_l1 is None and quantile != ROW_QUANTILE:
            raise ValueError(f"row_quantile={row_quantile!r} bounds nothing without max_row_l1")
        row_limit = None if max_row_l1 is None else _limit("max_row_l1", max_row_l1)
        return cls(_limit("max_l1", max_l1), row_limit, quantile)

    @property
    def limits(self) -> torch.Tensor:
        """[1 or 2, 1], to compare with a `Sample`'s errors."""
        values = [[limit] for limit in (self.max_l1, self.max_row_l1) if limit is not None]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    @property
    def quantiles(self) -> tuple[float, ...]:
        """Those of the rows' errors that have a limit."""
        return () if self.max_row_l1 is None else (self.row_quantile,)


def row_quantiles(
    out: torch.Tensor, dense: torch.Tensor, quantiles: Sequence[float]
) -> torch.Tensor:
    """[quantiles, H], over the relative L1 of each head's rows. Each is the error of some row.

    Rows that are zero on both sides, as padding is, are left out: they would dilute the others.
    """
    errors = row_errors(out, dense).double().nan_to_num(math.inf, math.inf)
    errors = errors.where((errors != 0) | dense.any(3), math.nan).transpose(0, 1).flatten(1)
    found = errors.nanquantile(errors.new_tensor(quantiles), 1, interpolation="higher")
    return found.nan_to_num(0, math.inf)


def _limit(name: str, value: float) -> float:
    if not 0 < checks.number(name, value, 0.0) < math.inf:
        raise ValueError(f"{name}={value!r} must be finite and above 0, such as 0.05 for 5%")
    return float(value)
