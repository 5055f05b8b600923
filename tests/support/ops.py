"""The ops, on patterns that no public function would build."""

from torch.utils._python_dispatch import TorchDispatchMode

from sparge_rocm._core.options import EXACT, GatherOptions
from sparge_rocm._core.problem import BlockProblem, UnionProblem
from sparge_rocm._ops import block, gather, qsa


def attend_luts(q, k, v, q_to_kv, kv_to_q, **settings):
    """[B, H, S, D] operands."""
    options = EXACT._replace(scale=q.shape[3] ** -0.5, **settings)
    return block.attn(BlockProblem(q, k, v, None, None, options, False, q_to_kv, kv_to_q))


def attend_index(q, k, v, index, backend="auto", **settings):
    """[T, H, D] operands."""
    options = GatherOptions(backend, q.shape[2] ** -0.5, **settings)
    return gather.attend_packed(q, k, v, index, options)


def union_of(indices, seq_k, group_size, backend):
    problem = UnionProblem(indices, seq_k, group_size, GatherOptions(backend, 1.0))
    return qsa.union(qsa.Listed(problem, None))


class Recording(TorchDispatchMode):
    """The last call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "sparge_rocm":
            self.calls[op.name()] = op, arguments
        return op(*arguments, **options or {})
