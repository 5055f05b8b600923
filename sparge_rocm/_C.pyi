"""The host extension, built from hip_csrc/binding.cpp. Pointers and streams are integers."""

from collections.abc import Mapping, Sequence

BLOCK_N: int
MAX_TOKEN_STRIDE: int
MAX_THREADS: int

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
    has_key_mask: bool
    selects: bool
    tests_similarity: bool
    probes: bool
    fills: bool
    centres_k: bool
    lists_tiles: bool
    int8_qk: bool
    fp8_v: bool
    def workspace_bytes(self) -> int: ...
    def workspace_layout(self) -> dict[str, tuple[int, int]]:
        """The first byte of each buffer, and the byte after its last."""

class View:
    def __init__(self, address: int, strides: Sequence[int]) -> None: ...

class Threshold:
    def __init__(self, table: int = 0, value: float = 0.0) -> None: ...

class Arguments:
    q: View
    k: View
    v: View
    out: View
    key_mask: View
    keep: View
    lse: int
    workspace: int
    stream: int
    scale: float
    tilt_scale: float
    band_low: int
    band_high: int
    diagonal: int
    causal: bool
    by_mass: bool
    attention_sink: bool
    keep_diagonal: bool
    round_up: bool
    amount: Threshold
    sim_threshold: Threshold
    pv_threshold: Threshold
    dense_tokens: int
    dense_spans: int

class Launcher:
    def __init__(self, problem: Problem, arguments: Arguments) -> None: ...
    def key_bits(self, kernel: Kernel, /) -> None: ...
    def k_pool(self, kernel: Kernel, /) -> None: ...
    def k_mean(self, kernel: Kernel, /) -> None: ...
    def k_stats(self, kernel: Kernel, /) -> None: ...
    def v_peaks(self, kernel: Kernel, /) -> None: ...
    def v_scale(self, kernel: Kernel, /) -> None: ...
    def v_quantise(self, kernel: Kernel, /) -> None: ...
    def tilt(self, kernel: Kernel, /) -> None: ...
    def groups(self, kernel: Kernel, /) -> None: ...
    def group_k_quantise(self, kernel: Kernel, /) -> None: ...
    def group_v_quantise(self, kernel: Kernel, /) -> None: ...
    def probe(self, kernel: Kernel, /) -> None: ...
    def block_map(self, kernel: Kernel, /) -> None: ...
    def attention(self, kernel: Kernel, head_remap: int, heads: int) -> None: ...
