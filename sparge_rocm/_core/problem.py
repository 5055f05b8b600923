"""A validated call, in the form that every kernel receives.

A problem holds inputs only. A kernel gets none that is empty, and each of its tensors has a
contiguous last dimension.

Problems with equal `plan_key`s share a plan. They may differ in their addresses, and in the number
of keys: a plan serves all lengths between two multiples of a block, so that it outlasts many steps
of a growing KV cache. The window and the outer strides of the `KV_TENSORS` then differ too.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions, Options, Window
from sparge_rocm._core.util import SymInt, cdiv

KV_TENSORS = ("k", "v", "k_pe", "key_mask", "k_scale", "v_scale")

ON_NVIDIA = torch.version.hip is None

SMALL_STORAGE = 2**31
"""Below so many bytes, Triton compiles for an AMD GPU with 32-bit offsets."""

GATHER_BLOCK = 128
"""Gather problems have no blocks, and share a plan between multiples of this."""

SCALE_GROUP = 128
"""The channels of a token that share a scale, in an fp8 cache with scales by token."""


class Grads(NamedTuple):
    """What a backward pass adds to its problem. Each is laid out as the forward pass's result."""

    out: torch.Tensor
    lse: torch.Tensor  # contiguous, like d_lse
    d_out: torch.Tensor
    d_lse: torch.Tensor


class Orders(NamedTuple):
    """Which token takes each place when a call is regrouped. Both are contiguous int32."""

    q: torch.Tensor  # [B, Hq, Sq]
    k: torch.Tensor  # [B, Hk, Sk]


class BlockProblem(NamedTuple):
    """Attention over blocks: those of `block_mask`, those of `q_to_kv`, or else predicted ones.

    Its results are the block mask when it only predicts; out and lse [B, Hq, Sq]; or dq, dk and dv.
    The steps of a regrouped call give its orders, and its tensors in those orders.
    """

    q: torch.Tensor  # [B, Hq, Sq, D], any strides
    k: torch.Tensor  # [B, Hk, Sk, D]
    v: torch.Tensor | None  # [B, Hk, Sk, Dv]; None when the call only predicts
    key_mask: torch.Tensor | None  # bool [B, Sk], True for real keys; the batch stride may be 0
    block_mask: torch.Tensor | None  # bool [B, Hq, Nq, Nk]; strides may be 0
    options: Options
    bshd: bool = False  # out and the gradients are [B, S, H, D]
    q_to_kv: BlockLut | None = None  # with the masks already taken into account
    kv_to_q: BlockLut | None = None  # for the backward pass
    grads: Grads | None = None
    orders: Orders | None = None

    def plan_key(self) -> Hashable:
        q, k, v, key_mask, block_mask, options, bshd, q_to_kv, kv_to_q, grads, orders = self
        seq_k, block = k.shape[2], options.block_n
        may_grow = grads is None and not options.regroup
        tables = *(q_to_kv or ()), *(kv_to_q or ()), *(orders or ())
        return (
            options,
            bshd,
            (seq_k // block, seq_k % block == 0, seq_k == 1) if may_grow else seq_k,
            layouts_of(q, block_mask, *tables, *(grads or ())),
            _kv_layouts(k, v, key_mask),
        )

    def heads_first(self, result: torch.Tensor) -> torch.Tensor:
        """out or a gradient as a [B, H, S, D] view."""
        return result.transpose(1, 2) if self.bshd else result

    @property
    def is_empty(self) -> bool:
        return self.q.numel() == 0 or self.k.numel() == 0

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def heads_q(self) -> int:
        return self.q.shape[1]

    @property
    def heads_k(self) -> int:
        return self.k.shape[1]

    @property
    def seq_q(self) -> int:
        return self.q.shape[2]

    @property
    def seq_k(self) -> int:
        return self.k.shape[2]

    @property
    def head_dim(self) -> int:
        return self.q.shape[3]

    @property
    def blocks_q(self) -> int:
        return cdiv(self.seq_q, self.options.block_m)

    @property
    def blocks_k(self) -> int:
        return cdiv(self.seq_k, self.options.block_n)

    @property
    def map_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads_q, self.blocks_q, self.blocks_k

    @property
    def window(self) -> Window:
        options, seq_q, seq_k = self.options, self.q.shape[2], self.k.shape[2]
        return Window.of(
            seq_q, seq_k, options.left, options.right, options.bottom_right, options.shift
        )

    @property
    def causal(self) -> bool:
        return self.options.right == 0

    @property
    def mean_query_scale(self) -> float:
        """The scale of the mean query that weights fill's groups.

        That mean spans the whole sequence, so a causal call must not use it: it takes plain means.
        So does a soft-capped call, whose scores are not linear in the query.
        """
        return 0.0 if self.causal or self.options.softcap else self.options.scale

    @property
    def masked(self) -> bool:
        """Whether anything other than the end of the sequence can hide a key."""
        return self.options.has_window or self.key_mask is not None


class Stages(NamedTuple):
    """What a block problem needs done, on any back end."""

    selects: bool  # some head scores its blocks
    probes: bool  # by the probe rows, rather than by the blocks' means
    tests_similarity: bool
    fills: bool  # or only pools the keys, for the survey
    surveys: bool  # blocks are ranked by need
    spreads: bool  # a pooled key's score allows for its group's variance
    int8_qk: bool
    fp8_v: bool
    centres_k: bool

    @classmethod
    def of(cls, problem: BlockProblem) -> "Stages":
        options, attends = problem.options, problem.v is not None
        given = problem.block_mask is not None or problem.q_to_kv is not None
        selects = not given and not (attends and options.keeps_all)
        tests_similarity = selects and max(options.sim_threshold) >= 0
        int8_qk = attends and options.quant != "none"
        surveys = selects and options.ranks_by_need
        fills = surveys or (
            attends and options.fill and (selects or problem.block_mask is not None)
        )
        return cls(
            selects=selects,
            probes=selects and options.predictor == "probe",
            tests_similarity=tests_similarity,
            fills=fills,
            surveys=surveys,
            spreads=fills and options.clustered,
            int8_qk=int8_qk,
            fp8_v=attends and options.quant == "int8_fp8",
            # K's mean shifts all of a row's scores alike, so only these two stages notice it.
            centres_k=options.smooth_k and (tests_similarity or int8_qk),
        )


class RestoreProblem(NamedTuple):
    """The contiguous results of a regrouped call. Its own are the same in the caller's order."""

    out: torch.Tensor  # [B, Hq, Sq, Dv]
    lse: torch.Tensor  # [B, Hq, Sq]
    order: torch.Tensor  # of the queries
    options: Options  # only the back end counts
    bshd: bool

    def plan_key(self) -> Hashable:
        return self.options.backend, self.bshd, layouts_of(self.out, self.lse, self.order)


class GatherProblem(NamedTuple):
    """Attention over the keys of an index.

    Its results are out and lse, or the gradients of q, k, v and any q_pe and k_pe.

    k and v may both be fp8, and then there is no soft cap and no backward pass. k_pe has k's dtype
    and scale, or q's dtype and no scale. Scales are fp32 [1, Hk, 1, 1], or both are *by token*:
    [B, Hk, Sk, 4] for 512 channels, and then the scaled numbers are rounded to q's dtype.
    """

    q: torch.Tensor  # [B, Hq, Sq, D]
    k: torch.Tensor  # [B, Hk, Sk, D]
    v: torch.Tensor  # [B, Hk, Sk, Dv]
    q_pe: torch.Tensor | None  # [B, Hq, Sq, E]: further channels of the score
    k_pe: torch.Tensor | None  # [B, Hk|1, Sk, E]
    key_index: KeyIndex
    options: GatherOptions
    bshd: bool = False  # all results have their tokens before their heads, lse too
    grads: Grads | None = None
    k_scale: torch.Tensor | None = None  # None is 1
    v_scale: torch.Tensor | None = None

    def plan_key(self) -> Hashable:
        q, k, v, q_pe, k_pe, index, options, bshd, grads, k_scale, v_scale = self
        seq_k, block = k.shape[2], GATHER_BLOCK
        return (
            options,
            bshd,
            (seq_k // block, seq_k % block == 0, seq_k == 1) if grads is None else seq_k,
            (index.group_size, index.run_length, index.covered, index.diagonal is None),
            layouts_of(q, q_pe, *index[:5], *(grads or ())),
            _kv_layouts(k, v, k_pe, k_scale, v_scale),
            (k.dtype, k_pe is not None and k_pe.dtype),
            self.v_is_k,
        )

    def heads_first(self, result: torch.Tensor) -> torch.Tensor:
        """A result as a [B, H, S, ...] view."""
        return result.transpose(1, 2) if self.bshd else result

    @property
    def covered(self) -> int:
        """The queries from this one on see nothing, and no kernel writes their results."""
        if not (self.q.numel() and self.k.numel() and self.key_index.indices.numel()):
            return 0
        seq_q, covered = self.q.shape[2], self.key_index.covered
        return seq_q if covered is None else min(covered, seq_q)

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def index_shape(self) -> tuple[int, int, int, int]:
        """[B, groups, Hk, n], to which the index's tables broadcast."""
        index, (batch, heads_k, *_) = self.key_index, self.k.shape
        if index.groups is None:
            return batch, cdiv(self.q.shape[2], index.group_size), heads_k, index.indices.shape[-1]
        return batch, len(index.groups), heads_k, index.indices.shape[-1]

    @property
    def max_seq_k(self) -> int:
        """The most keys that a problem with the same plan has."""
        return cdiv(self.k.shape[2], GATHER_BLOCK) * GATHER_BLOCK

    @property
    def widest(self) -> int:
        """The channels of a score or of a value, whichever has more."""
        pe_dim = 0 if self.k_pe is None else self.k_pe.shape[3]
        return max(self.k.shape[3] + pe_dim, self.v.shape[3])

    @property
    def v_is_k(self) -> bool:
        """Whether v is the leading channels of k, so that one load serves both."""
        k, v = self.k, self.v
        if k is v or k.data_ptr() != v.data_ptr():
            return k is v
        return v.shape[3] <= k.shape[3] and strides_of(k)[:3] == strides_of(v)[:3]

    @property
    def is_fp8(self) -> bool:
        return self.k.dtype != self.q.dtype

    @property
    def scales_by_token(self) -> bool:
        """Such scales lie in their tokens' rows, so a v that is k also has k's."""
        return self.k_scale is not None and self.k_scale.shape[3] > 1


MAX_SCORES = 2**26
"""The scores that a kernel of QSA's indexer holds at a time, unless a few rows have more."""

NOT_FINITE = 0x7F800000
"""The bits of +inf, which stand for a NaN score too. So such a block ranks first."""


class IndexerProblem(NamedTuple):
    """Some queries of QSA's indexer, each with the range of pooled keys that it may choose from.

    Its result is int64 [n, kept]: the ranks of each query's best blocks, and -1 for the rest. A
    rank holds the score's bits above 2^31 - 1 - block, so an earlier block wins a tie.
    """

    q: torch.Tensor  # contiguous [n, H, d]
    keys: torch.Tensor  # contiguous [blocks, d]
    firsts: torch.Tensor  # int64 [n]
    stops: torch.Tensor
    options: GatherOptions  # only the back end counts

    def plan_key(self) -> Hashable:
        """One plan serves every chunk of a sequence."""
        return self.options, self.q.shape[1:], self.q.dtype


class UnionProblem(NamedTuple):
    """The keys that each `group_size` consecutive queries list, once each and in order.

    Its results are the `indices`, `groups` and `query_bits` of a `KeyIndex`.
    """

    indices: torch.Tensor  # [Sq, n]
    seq_k: SymInt
    group_size: SymInt
    options: GatherOptions  # only the back end counts

    def plan_key(self) -> Hashable:
        return (
            self.options,
            self.group_size,
            layouts_of(self.indices),
            cdiv(self.seq_k, GATHER_BLOCK),
        )


def strides_of(x: torch.Tensor) -> list[int]:
    """With 0 for a dimension of one element, whose stride torch leaves arbitrary."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def with_unit_stride(x: torch.Tensor) -> torch.Tensor:
    """Only a tensor whose last dimension is not contiguous is copied."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


_Problem = TypeVar("_Problem", BlockProblem, GatherProblem)


def with_unit_strides(problem: _Problem) -> _Problem:
    """Applies `with_unit_stride` to the tensors before the problem's pattern."""
    operands = 4 if isinstance(problem, BlockProblem) else 5
    leading: Any = problem[:operands]
    for x in leading:
        if x is not None and x.stride()[-1] != 1:  # faster than stride(-1), which parses
            copies: list[Any] = [None if x is None else with_unit_stride(x) for x in leading]
            return type(problem)(*copies, *cast(Any, problem[operands:]))
    return problem


def layouts_of(*tensors: torch.Tensor | None) -> Hashable:
    layouts = []
    for x in tensors:
        layouts.append(x is not None and (x.shape, x.stride(), x.dtype, x.data_ptr() % 16))
    return tuple(layouts)


def _kv_layouts(*tensors: torch.Tensor | None) -> Hashable:
    """Of [B, H, S, D] tensors, all that kernels are chosen or compiled by, but not S.

    That is the alignment and the magnitude of the strides that grow with S, and whether the
    storage is small.
    """
    layouts: list[Hashable] = []
    for x in tensors:
        if x is None:
            layouts.append(None)
            continue
        shape: Sequence[int] = x.shape
        strides = x.stride()
        if len(strides) == 2:  # a key mask, for whose alignment no kernel is compiled
            shape, strides = (shape[0], 1, 0, 1), (1 << strides[0].bit_length(), 0, 1, 1)
        (batch, heads, _, channels), (outer, inner, token, _) = shape, strides
        layouts += batch, heads, channels, token, x.data_ptr() % 16
        layouts += outer % 16, inner % 16, outer.bit_length(), inner.bit_length()
        layouts.append((ON_NVIDIA and x.is_cuda) or x.untyped_storage().nbytes() < SMALL_STORAGE)
    return tuple(layouts)
