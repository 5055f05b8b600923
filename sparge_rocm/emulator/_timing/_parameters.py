"""Every number in the timing model, with its source. Times are in cycles.

None is fitted to a kernel of this project: a change needs a measurement or a document from outside.
The numbers are the MI300X's. gfx950 carries them over, except where `ARCHITECTURES` has its own.

    [calculator]  ROCm/amd_matrix_instruction_calculator
    [LLVM]        SISchedule.td, SIDPGFX942FullSpeedModel and SIDPGFX950FullSpeedModel
    [guide]       nod-ai/amd-shark-ai, the kernel optimization guide and `empirical-lds`
    [tutorials]   ROCm/gfx950-gluon-tutorials
    [streams]     "XDL to PK_F32 issue-timing benchmark", measured on MI308X and MI350X
    [C&C]         Chips and Cheese, on GCN and "Testing AMD's Giant MI300X"
    [benches]     a comment in rocmgpubenches, which is a weak source
    [aiter]       ROCm/aiter, the table of rates in op_tests/cpp/mha/README.md
"""

from dataclasses import dataclass
from typing import NamedTuple

TURN = 4  # between a SIMD's chances to issue, and the length of a wait state [C&C]
VECTOR_CYCLES = 4  # also integer multiplication and fp64 [LLVM]; conversions are assumed alike
PASS_CYCLES = 4  # of an MFMA, whose passes are in _isa/_matrix.py [calculator], [LLVM]
WIDE_MFMA_ISSUE = 4  # more than `mfma_issue`, for gfx950's own shapes: 8 for 32x32x16 [tutorials]
LANE_SWAP_CYCLES = 8  # v_permlane takes 4 to 8 [guide], and these write two registers
LANE_EXCHANGE_CYCLES = 2  # in the banks, as a dword access without conflicts: assumed


class Architecture(NamedTuple):
    """What differs between the chips. A bank of LDS holds dwords, and two SIMDs share a bus."""

    transcendental_cycles: int
    lds_read_banks: int
    lds_write_banks: int  # also for atomics
    # The banks serve adjacent lanes together, except that a 16-byte read joins these fours.
    lds_read_128_quads: tuple[tuple[int, ...], ...]
    lds_address_cycles: int  # on the bus
    lds_dword_cycles: int  # on the bus, each way, for a dword of every lane


ARCHITECTURES = {
    "gfx942": Architecture(
        transcendental_cycles=16,  # [LLVM], [C&C]
        lds_read_banks=32,  # [guide]
        lds_write_banks=32,  # [guide]
        lds_read_128_quads=((0, 20), (4, 16), (8, 28), (12, 24)),  # [guide]
        lds_address_cycles=4,  # 16 lanes a cycle [tutorials]
        lds_dword_cycles=4,  # at 64 bytes a cycle: assumed
    ),
    "gfx950": Architecture(
        transcendental_cycles=8,  # [tutorials]
        lds_read_banks=64,  # [guide]
        lds_write_banks=32,  # carried over: only reads are said to be twice as fast [guide]
        lds_read_128_quads=((0, 12, 20, 24), (4, 8, 16, 28)),  # [guide]
        lds_address_cycles=2,  # at 128 bytes a cycle [tutorials]
        lds_dword_cycles=2,  # the same
    ),
}

LINE_BYTES = 128  # [guide]
L1_BYTES_PER_CYCLE = 64  # assumed
L1_ADJACENT_CYCLES = 4  # for dwords of which each four lanes' are adjacent [guide]
L1_SCATTERED_CYCLES = 16  # for any other access [guide]
# The Infinity Cache's 11.9 TB/s [C&C], over 304 compute units at the peak clock of 2.1 GHz
FABRIC_BYTES_PER_CYCLE = 11.9e12 / 304 / 2.1e9

# Atomics leave a unit in aligned requests, each as dear as a full one: assumed.
ATOMIC_REQUEST_BYTES = 64
# A unit's share of what the whole chip sustains, about 1 TB/s. Fitted to AMD's backward kernels:
# with 32-bit atomics they have 0.90 of the rate with 16-bit ones on an MI300X, but 1.04 of it on an
# MI308, which has a quarter of the units [aiter]. The model gives 1.04 without this limit.
ATOMIC_REQUEST_CYCLES = 23


@dataclass(frozen=True)
class UnitParameters:
    """Those that the replay reads."""

    mfma_issue: int = 4  # until another vector instruction may follow [calculator]
    packed_gap: int = 8  # from an MFMA's end until packed or dot arithmetic may start [streams]
    taken_branch: int = 20  # assumed
    barrier: int = 16  # from the last arrival: assumed
    relaunch: int = 500  # from a workgroup's end to the start of the next: assumed
    scalar_latency: int = 60  # assumed
    lds_latency: int = 44  # about 50 with the buses and the banks [guide]
    lds_queue: int = 8  # instructions of two SIMDs: assumed
    memory_queue: int = 16  # instructions ahead of the L1: assumed
    l1_lines: int = (32 << 10) // LINE_BYTES  # [guide]
    l1_latency: int = 116  # about 120 with the addresses [benches]
    l2_line_cycles: int = LINE_BYTES // L1_BYTES_PER_CYCLE
    l2_latency: int = 200  # about 215 with the jitter [benches]
    miss_latency: int = 450  # the Infinity Cache's 218 ns [C&C]
    jitter: int = 32  # up to this much is added to those two: assumed
    miss_percent: int = 10  # of L2: assumed
    miss_run_lines: int = 64  # adjacent lines that hit or miss together: assumed
