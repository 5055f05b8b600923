"""SpargeAttn's interface on our kernels: import from here in place of `spas_sage_attn`."""

from sparge_rocm.compat._checkpoint import (
    extract_sparse_attention_state_dict,
    load_sparse_attention_state_dict,
)
from sparge_rocm.compat._functions import (
    block_sparse_sage2_attn_cuda,
    spas_sage2_attn_meansim_cuda,
    spas_sage2_attn_meansim_topk_cuda,
    spas_sage_attn_meansim_cuda,
    spas_sage_attn_meansim_topk_cuda,
)
from sparge_rocm.compat._tuner import SparseAttentionMeansim

__all__ = [
    "SparseAttentionMeansim",
    "block_sparse_sage2_attn_cuda",
    "extract_sparse_attention_state_dict",
    "load_sparse_attention_state_dict",
    "spas_sage2_attn_meansim_cuda",
    "spas_sage2_attn_meansim_topk_cuda",
    "spas_sage_attn_meansim_cuda",
    "spas_sage_attn_meansim_topk_cuda",
]
