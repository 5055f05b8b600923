"""The host extension, built from hip_csrc/binding.cpp. Pointers and streams are integers."""

from collections.abc import Mapping, Sequence

MAX_TOKEN_STRIDE: int
MAX_THREADS: int
MAX_LIST_KEYS: int
MAX_SPLITS: int

class HipError(RuntimeError): ...

class Runtime:
    def __init__(self, entry_points: Mapping[str, int]) -> None: ...

class Kernel:
    def __init__(self, runtime: Runtime, code_object: bytes, name: str) -> None: ...

class Problem:
    batch: int
    heads_q: int
    heads_k: int
    seq_q: int
    seq_k: int
    head_dim: int
    block_m: int
    block_n: int
    ragged_blocks_q: int
    has_key_mask: bool
    selects: bool
    tests_similarity: bool
    probes: bool
    fills: bool
    tilts: bool
    surveys: bool
    spreads: bool
    centres_k: bool
    builds_lut: bool
    given_lut: bool
    int8_qk: bool
    fp8_v: bool
    orders_rows: bool
    def workspace_bytes(self) -> int: ...
    def workspace_layout(self, seq_k: int) -> dict[str, tuple[int, int]]:
        """The first byte of each buffer, and the byte after its last."""

class View:
    def __init__(self, strides: Sequence[int]) -> None: ...

class Threshold:
    def __init__(self, table: int = 0, value: float = 0.0) -> None: ...

class Rule:
    topk: Rule
    cdf: Rule
    fidelity: Rule

class Arguments:
    q: View
    k: View
    v: View
    out: View
    key_mask: View
    block_mask: View
    lut_strides: Sequence[int]
    xcds: int
    scale: float
    softcap: float
    mean_query_scale: float
    causal: bool
    rule: Rule
    attention_sink: bool
    keep_diagonal: bool
    round_up: bool
    threshold: Threshold
    sim_threshold: Threshold
    pv_threshold: Threshold
    dense_tokens: int
    dense_spans: int
    exact_rows: int
    least_kept: int

class Plan:
    def __init__(
        self,
        problem: Problem,
        arguments: Arguments,
        stages: Sequence[tuple[str, Kernel]],
        head_groups: Sequence[tuple[Kernel, int, int]],
        row_order: Kernel | None,
        /,
    ) -> None: ...
    def launch(self, *call: int | Sequence[int]) -> None:
        """Queue every stage. hip_csrc/host/plan.hpp lists the arguments."""

class BreakEven:
    def __init__(self, queries: int, keys: int, work: int, /) -> None: ...

class VarlenProblem:
    longest: Problem
    break_even: BreakEven
    batch: int
    tokens: int
    blocks_q: int
    left: int
    right: int
    pages: int
    page_size: int
    packed_keys: int
    cache_format: int
    table_stride: int
    scale_strides: Sequence[int]
    orders_rows: bool
    def most_splits(self) -> int: ...
    def workgroups(self) -> int: ...
    def workspace_bytes(self) -> int: ...
    def workspace_layout(self) -> dict[str, tuple[int, int]]: ...

class VarlenPlan:
    def __init__(
        self,
        problem: VarlenProblem,
        arguments: Arguments,
        stages: Sequence[tuple[str, Kernel]],
        schedule: Kernel,
        attend: Kernel,
        row_order: Kernel | None,
        combine: Kernel | None,
        /,
    ) -> None: ...
    def launch(self, *call: int | Sequence[int]) -> None:
        """Queue its kernels. hip_csrc/host/varlen.hpp lists the arguments."""

class KeyIndex:
    batch_stride: int
    group_stride: int
    head_stride: int
    entry_bytes: int
    width: int
    num_groups: int
    group_size: int
    run_length: int

class GatherArgs:
    index: KeyIndex
    batch: int
    heads_k: int
    group: int
    seq_q: int
    dim: int
    pe_dim: int
    value_dim: int
    tile_rows: int
    tiles: int
    splits: int
    xcds: int
    def __init__(self, strides: Sequence[Sequence[int]], scale: float, softcap: float, /) -> None:
        """`strides` are the first three of q, k, v, q_pe, k_pe, their two scales, out and lse."""

class GatherPlan:
    def __init__(
        self, args: GatherArgs, attend: Kernel, threads: int, combine: Kernel | None, /
    ) -> None: ...
    def launch(self, *call: int | Sequence[int]) -> None:
        """Queue its kernels. hip_csrc/host/gather.hpp lists the arguments."""

class BackwardProblem:
    def __init__(
        self,
        *,
        batch: int,
        heads_q: int,
        heads_k: int,
        seq_q: int,
        seq_k: int,
        head_dim: int,
        block_m: int,
        block_n: int,
        splits: int,
        min_offset: int,
        max_offset: int,
        lut_batch: int,
        lut_heads: int,
        least_keys: int,
        xcds: int,
        scale: float,
        softcap: float,
    ) -> None: ...

class BackwardLauncher:
    def __init__(
        self,
        problem: BackwardProblem,
        row_terms: Kernel,
        round_sums: Kernel,
        keys: Kernel,
        queries: Kernel,
        merge_lists: Kernel | None = None,
        fused: Kernel | None = None,
    ) -> None: ...
    def launch(self, *call: object) -> None:
        """Queue every kernel. hip_csrc/host/backward.hpp lists the arguments."""
