"""Every number in the timing model, with its source. Times are in cycles.

None is fitted to a kernel of this project: a change needs a measurement or a document from outside.

    [calculator]  ROCm/amd_matrix_instruction_calculator
    [LLVM]        SISchedule.td, SIDPGFX942FullSpeedModel
    [guide]       nod-ai/amd-shark-ai, the kernel optimization guide and `empirical-lds`
    [tutorials]   ROCm/gfx950-gluon-tutorials
    [streams]     "XDL to PK_F32 issue-timing benchmark", measured on MI308X and MI350X
    [C&C]         Chips and Cheese, on GCN and "Testing AMD's Giant MI300X"
    [benches]     a comment in rocmgpubenches, which is a weak source
    [aiter]       ROCm/aiter, the table of rates in op_tests/cpp/mha/README.md
"""

from dataclasses import dataclass

TURN = 4  # between a SIMD's chances to issue, and the length of a wait state [C&C]
VECTOR_CYCLES = 4  # also integer multiplication and fp64 [LLVM]; conversions are assumed alike
TRANSCENDENTAL_CYCLES = 16  # [LLVM], [C&C]
MFMA_CYCLES = {  # [calculator]
    "32x32x2": 64,
    "32x32x8": 32,
    "32x32x16": 32,
    "16x16x4": 32,
    "16x16x16": 16,
    "16x16x32": 16,
}

LDS_BANKS = 32  # of a dword each [guide]
LDS_ADDRESS_CYCLES = 4  # 16 lanes a cycle, on a bus that two SIMDs share [tutorials]
LDS_DWORD_CYCLES = 4  # for a dword of every lane, at 64 bytes a cycle each way: assumed
LANE_EXCHANGE_CYCLES = 2  # in the banks, as a dword access without conflicts: assumed
# The banks serve adjacent lanes together, except that a 16-byte read pairs these fours [guide].
LDS_READ_128_QUADS = ((0, 20), (4, 16), (8, 28), (12, 24))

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
