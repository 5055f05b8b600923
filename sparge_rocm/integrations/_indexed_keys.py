"""transformers' models whose indexer lists each query's keys, as DeepSeek-V3.2's does.

Their attention expands a latent cache into keys and values for each head. A gather of those would
serve one head, so the expansion is left out, and moves to the queries and the output instead.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from packaging.version import Version
from transformers import __version__
from transformers.utils import is_tracing

from sparge_rocm._api.indexed import sparse_mla
from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _lazy_mask

MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
"""Their lists name each token at most once, and serve all heads."""

# Here the cache is written before the expansion, and the mask only repeats the lists. Earlier ones
# may cache what is expanded, and list keys that the mask hides.
_IS_RECENT = Version(__version__) >= Version("5.27.dev0")


def is_known(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "model_type", None) in MODEL_TYPES


def keep_latents(model: Any, is_ours: Callable[[str], bool]) -> None:
    """Make `expand_kv` hand on its arguments, in the layers whose implementation `is_ours`."""
    if not (_IS_RECENT and is_known(model)):
        return
    sources = {sys.modules.get(base.__module__) for base in type(model).__mro__}
    for kind in [kind for source in sources if source for kind in vars(source).values()]:
        if isinstance(kind, type) and "expand_kv" in vars(kind) and not _own_expansion(kind):
            layer: Any = kind
            layer.expand_kv = _unless_ours(layer.expand_kv, is_ours)


def _unless_ours(expand: Callable[..., Any], is_ours: Callable[[str], bool]) -> Callable[..., Any]:
    @functools.wraps(expand)
    def expand_kv(module: Any, kv_nope: torch.Tensor, k_rot: torch.Tensor) -> Any:
        if _has_latents(module) and is_ours(module.config._attn_implementation):
            return kv_nope, k_rot
        return expand(module, kv_nope, k_rot)

    vars(expand_kv)["sparge_original"] = expand
    return expand_kv


def _own_expansion(kind: Any) -> Any:
    """The class's `expand_kv` before `keep_latents`, if that has replaced it."""
    return getattr(getattr(kind, "expand_kv", None), "sparge_original", None)


def _has_latents(module: Any) -> bool:
    """Only a linear map can be moved. An adapter may not be one, nor an input's fixed rounding."""
    projection = getattr(module, "kv_b_proj", None)
    return (
        is_known(module)
        and _own_expansion(type(module)) is not None
        and isinstance(projection, torch.nn.Linear)
        and projection.bias is None
        and getattr(projection, "activation_scheme", None) != "static"
    )


def attend(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    indices: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    """[B, H, S, Dv], from what the attention function is given."""
    lists = _visible(indices, mask)[:, :, None]
    if not _has_latents(module):
        warn_once(
            f"{type(module).__name__} gathers keys for each head, which is slow; the latent form "
            "needs transformers 5.27 or later, and a kv_b_proj that is a plain linear layer"
        )
        return sparse_mla(q, k, v, lists, q[..., :0], k[..., :0], False, **options)
    latent, k_rot = k, v
    q_nope, q_rot = q.split([q.shape[3] - k_rot.shape[3], k_rot.shape[3]], 3)
    # The layer itself gives its matrices, however its weights are quantised, sharded or offloaded.
    basis = torch.eye(latent.shape[3], dtype=latent.dtype, device=latent.device)[None, None]
    no_positions = basis.new_zeros(*basis.shape[:3], k_rot.shape[3])
    to_keys, to_values = _own_expansion(type(module))(module, basis, no_positions)
    absorbed = torch.einsum("bhsd,hcd->bhsc", q_nope, to_keys[0, :, :, : q_nope.shape[3]])
    latent = latent.to(absorbed.dtype)  # autocast would make two copies, which are both loaded
    out = sparse_mla(absorbed, latent, latent, lists, q_rot, k_rot, False, **options)
    return torch.einsum("bhsc,hcd->bhsd", out, to_values[0])


def as_dense(
    module: Any, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, indices: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The keys, values and mask of the model's eager attention."""
    if _has_latents(module):
        k, v = _own_expansion(type(module))(module, k, v)
    if _IS_RECENT:
        return k, v, mask
    seen = indices.new_zeros(*indices.shape[:2], k.shape[2] + 1, dtype=torch.bool)
    seen.scatter_(2, _visible(indices, mask).long() + 1, True)
    return k, v, seen[:, None, :, 1:]


def _visible(indices: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """The lists, with -1 for the keys that the mask hides. The indexer has read its cells."""
    if _IS_RECENT or mask is None:
        return indices
    cells = _lazy_mask.cells_of(mask)[:, 0].expand(*indices.shape[:2], -1)
    listed = cells.gather(2, indices.long().clamp(0, cells.shape[2] - 1))
    if listed.dtype == torch.bool:
        return indices.where(listed, -1)
    hidden = listed <= torch.finfo(listed.dtype).min
    if not (
        isinstance(mask, _lazy_mask.LazyMask)
        or is_tracing(listed)
        or (hidden | (listed == 0)).all()
    ):
        raise NotImplementedError(
            "attention_mask adds a bias to keys that the model chose, which sparse_mla cannot; "
            'pass a mask that only hides keys, or use attn_implementation="sdpa"'
        )
    return indices.masked_fill(hidden, -1)
