"""A consumer warpgroup: how its matrices lie in registers, and inline PTX to keep two in step."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_VOTE_BARRIERS = (8, 9)  # Triton takes its named barriers from 0 up
_JOINT_VOTE_BARRIER = 10
_TURN_BARRIERS = (11, 12)
_MEET = gl.constexpr("bar.sync 13, 256; mov.b32 $0, 0;")


@gluon.jit
def _run(PTX: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _turn(verb: str, half: int) -> str:
    return f"bar.{verb} {_TURN_BARRIERS[half]}, 256; mov.b32 $0, 0;"


@gluon.jit
def wait_for_turn(HALF: gl.constexpr) -> None:
    """Taking turns at the tensor cores keeps the warpgroups half a tile apart."""
    _run(_turn("sync", HALF))


@gluon.jit
def pass_turn(HALF: gl.constexpr) -> None:
    _run(_turn("arrive", 1 - HALF))


@gluon.jit
def meet() -> None:
    """A barrier for both warpgroups."""
    _run(_MEET)


@gluon.constexpr_function
def _ballot(half: int, voters: int) -> str:
    barrier = _VOTE_BARRIERS[half] if voters == 1 else _JOINT_VOTE_BARRIER
    return (
        "{ .reg .pred vote; or.b32 $0, $2, $3; setp.ne.b32 vote, $0, 0; mov.b32 $1, $0;"
        f" bar.red.or.pred vote, {barrier}, {128 * voters}, vote;"
    )


@gluon.jit
def any_row(votes: gl.tensor, HALF: gl.constexpr, VOTERS: gl.constexpr) -> gl.tensor:
    """Whether any row of one warpgroup, or of both, votes yes.

    This is one barrier instruction, where a reduction would go through shared memory. Inline PTX
    cannot take a tensor and return a scalar, so two statements share one scope. The first takes
    each thread's two rows. The second reads the result through a warp vote, which tells the
    assembler that a branch on it is uniform.
    """
    gl.inline_asm_elementwise(
        _ballot(HALF, VOTERS), "=r,=r,r,r", [votes.to(gl.int32)], gl.int32, is_pure=False, pack=2
    )
    return _run("vote.sync.any.pred vote, vote, -1; selp.b32 $0, 1, 0, vote; }") != 0


@gluon.constexpr_function
def _move(outputs: int, inputs: int) -> tuple[str, str]:
    """PTX and constraints that copy the first input to every output."""
    moves = "".join(f"mov.b32 ${i}, ${outputs};" for i in range(outputs))
    return moves, ",".join(["=r"] * outputs + ["r"] * inputs)


@gluon.jit
def to_words(x: gl.tensor) -> gl.tensor:
    """Narrow values as whole registers, each repeated so that the shape stays.

    Carried round a loop in their own type, they would be unpacked and packed again every time.
    """
    PACK: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise(
        _move(PACK, 1)[0], _move(PACK, 1)[1], [x], gl.int32, False, PACK
    )


@gluon.jit
def from_words(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    PACK: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    return gl.inline_asm_elementwise(
        _move(1, PACK)[0], _move(1, PACK)[1], [words], DTYPE.value, True, PACK
    )


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """An integer that LLVM knows nothing about.

    It would otherwise work out a loop's addresses ahead of the loop, and keep each in a register.
    """
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [gl.to_tensor(x)], gl.int32, is_pure=False, pack=1
    )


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


@triton.jit
def interleave_keys(x: tl.tensor) -> tl.tensor:
    """Reorder the columns of [M, N] so that a thread's accumulators form its 8-bit operand.

    On Hopper a thread accumulates columns {0, 1, 8, 9} + 2t of every 16, and supplies columns
    {0, 1, 2, 3} + 4t of an operand. Reordering P and V alike moves no data between threads.
    """
    M: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    return x.reshape(M, N // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(M, N)
