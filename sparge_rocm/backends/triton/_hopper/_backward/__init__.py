"""The backward pass on Hopper, in five products where the portable kernels take seven.

One program runs on each multiprocessor. A loader claims a column of tiles, and streams its queries
in steps. Two warpgroups hold dK and dV of 64 keys each in registers, and add their share of dQ
to fp32 sums in global memory.
"""

import torch

from sparge_rocm._call import Backward, Call
from sparge_rocm.backends.triton import _gradient
from sparge_rocm.backends.triton._device import Device
from sparge_rocm.backends.triton._hopper._host import HAS_GLUON, descriptor, suits_tma
from sparge_rocm.backends.triton._plan import Operand, Plan, list_arguments, padded_dim

if HAS_GLUON:
    from sparge_rocm.backends.triton._hopper._backward._kernel import (
        differentiate_columns,
        finish_dq,
    )

_COLUMNS_EACH = 6  # with fewer for each program, the longest column decides the time


def _shares(call: Call, device: Device) -> int:
    """Into how many parts to cut each group of query heads, so that there are enough columns."""
    group, columns = call.heads_q // call.heads_k, call.batch * call.heads_k * call.blocks_k
    needed = _COLUMNS_EACH * device.processors / columns
    return next((n for n in range(1, group) if group % n == 0 and n >= needed), group)


def backward(problem: Backward, device: Device) -> None:
    call, dim = problem.call, padded_dim(problem.call)
    assert call.v is not None
    d_out = problem.d_out
    if not suits_tma(d_out):
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    terms = _gradient.empty_terms(problem.lse)
    # A whole tile of queries in each step is faster, where the registers can hold it.
    step = 128 if dim == 64 and not call.options.softcap else 64
    queries, lines = terms[0].numel(), step * dim // 64  # lines of 32 sums from each warpgroup
    zeros = terms.new_zeros(queries * dim + 1)  # one fill for the sums and the work counter
    dq_sums, next_column = zeros[:-1].view(-1, 2, lines, 32), zeros[-1:].view(torch.int32)
    shares, dk, dv = _shares(call, device), problem.dk, problem.dv
    if shares > 1:
        dk, dv = dk.new_empty(2, call.batch, call.heads_k * shares, *dk.shape[2:])
    columns = call.batch * call.heads_k * shares * call.blocks_k
    with device.memory((terms, zeros, problem.dq, dk, dv)):
        _gradient.write_terms(device, terms, problem.out, problem.lse, d_out, problem.d_lse)
        device.launch(
            differentiate_columns,
            min(columns, device.processors),
            descriptor(call.q, step, dim),
            descriptor(call.k, 128, dim, parts=128 // step),
            descriptor(call.v, 128, dim),
            descriptor(d_out, step, dim),
            descriptor(dq_sums, lines, 32),
            descriptor(dk, 64, dim),
            descriptor(dv, 64, dim),
            next_column,
            *terms,
            call.key_mask,
            *list_arguments(problem.columns),
            call.options.softcap or None,
            call.options.scale,
            columns,
            shares,
            *Plan(call, device, on_hopper=True).geometry,
            num_warps=4,
            maxnreg=168,
        )
        device.launch(
            finish_dq,
            queries // 64,
            dq_sums,
            Operand.of(problem.dq),
            call.options.scale,
            call.seq_q,
            call.heads_q,
            CHANNELS=call.head_dim,
            DIM=dim,
        )
    if shares > 1:
        for parts, total in ((dk, problem.dk), (dv, problem.dv)):
            torch.sum(parts.unflatten(1, (-1, shares)), 2, out=total)
