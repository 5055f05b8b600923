"""Catch the calls that diffusers' `dispatch_attention_fn` gives to any of its back ends.

diffusers has no way to add one, so each is wrapped while a patch is on. Outside a patched layer,
a wrapper only passes its call on.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations._diffusion.site import Group, current_site

Backend = Callable[..., Any]

_SDPA_OPTIONS = ("dropout_p", "is_causal", "scale", "enable_gqa")
_KNOWN = ("query", "key", "value", "attn_mask", "_parallel_config", *_SDPA_OPTIONS)

_originals: dict[Backend, Backend] = {}  # by their wrappers


def wrap() -> None:
    """Also those that were registered since the last call."""
    backends = _registered()
    for name, backend in backends.items():
        if backend not in _originals:
            backends[name] = _catching(backend)


def unwrap() -> None:
    backends = _registered()
    backends.update({name: _originals.get(x, x) for name, x in backends.items()})


def _registered() -> dict[Any, Backend]:
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return {} if dispatch is None else dispatch._AttentionBackendRegistry._backends


@functools.cache
def _catching(backend: Backend) -> Backend:
    def caught(*args: Any, **kwargs: Any) -> Any:
        if args or (site := current_site()) is None:
            return backend(*args, **kwargs)
        q, k, v = (kwargs[name].transpose(1, 2) for name in ("query", "key", "value"))
        mask = kwargs.get("attn_mask")
        if mask is not None and not isinstance(mask, torch.Tensor):
            return site.passed_by(f"a {type(mask).__name__} as attn_mask", backend, kwargs)
        for name, value in kwargs.items():
            if name not in _KNOWN and value is not None and value is not False:
                return site.passed_by(f"attention_kwargs[{name!r}]", backend, kwargs)
        group = None
        if parallel := getattr(kwargs.get("_parallel_config"), "context_parallel_config", None):
            if parallel.ring_degree > 1:
                warn_once("to run sparse over several GPUs, set ulysses_degree and not ring_degree")
                return site.passed_by("diffusers' ring attention", backend, kwargs)
            group = Group(parallel._ulysses_mesh, even=not parallel.ulysses_anything)
        if mask is not None and mask.shape == (len(q), k.shape[2]):
            mask = mask[:, None, None]
        options = {name: kwargs[name] for name in _SDPA_OPTIONS if name in kwargs}
        # As an SDPA call it reaches the site with that mode off, even in a compiled graph.
        site.detour = functools.partial(_heads_first, backend, kwargs), group
        return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2)

    caught.__wrapped__ = backend  # type: ignore[attr-defined]
    _originals[caught] = backend
    return caught


def _heads_first(backend: Backend, kwargs: dict[str, Any]) -> torch.Tensor:
    return backend(**kwargs).transpose(1, 2)
