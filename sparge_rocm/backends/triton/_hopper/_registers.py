"""How a warpgroup's matrices lie in its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def accumulator(columns: int, operand: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, columns, 256 // operand.primitive_bitwidth]
    )


@gluon.jit
def as_left(x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """One product's result as the left operand of the product that adds to `acc`."""
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 32 // DTYPE.primitive_bitwidth)
    return gl.convert_layout(x, layout, assert_trivial=True).to(DTYPE)


@gluon.jit
def by_row(x: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@gluon.jit
def sum_by_thread(x: gl.tensor) -> gl.tensor:
    """[M, N] to [M, 4]: a row's four threads add up their sums only at the end of the list."""
    return gl.sum(gl.sum(x.reshape(x.shape[0], x.shape[1] // 8, 4, 2), 1), 2)
