"""One call of a patched attention module: what of it runs sparse, and with which text."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F

from sparge_rocm._core.torch_internals import function_modes
from sparge_rocm._core.util import warn_once
from sparge_rocm.distributed._balance import Balance
from sparge_rocm.distributed._joint import Shares
from sparge_rocm.distributed._shards import eager
from sparge_rocm.integrations import _sdpa
from sparge_rocm.integrations._diffusion import ulysses
from sparge_rocm.integrations._diffusion.families import Spans
from sparge_rocm.integrations._diffusion.stopwatch import Stopwatch
from sparge_rocm.integrations._layers import Layer
from sparge_rocm.integrations._masks import is_key_padding
from sparge_rocm.integrations._sdpa import Call, Exact, ReadMask, Redirect

Dense = Callable[[], torch.Tensor]
"""Runs a call as it would without the patch, and gives [B, H, S, D]."""


class Ranks(Protocol):
    """Those that a framework has split a call's tokens over."""

    def attend(
        self, call: Call, layer: Layer, sequence: "Sequence", balance: Balance
    ) -> torch.Tensor | None: ...


class Group(NamedTuple):
    """The ranks of diffusers' Ulysses."""

    mesh: Any
    even: bool  # all hold as many tokens

    def attend(
        self, call: Call, layer: Layer, sequence: "Sequence", balance: Balance
    ) -> torch.Tensor | None:
        return _ulysses_attend(call, layer, sequence, self, balance)


class Sequence(NamedTuple):
    """What the module's arguments tell of the tokens that it attends over."""

    batch: int  # 0 if unknown
    spans: Spans = ()  # of the whole sequence, which stay exact
    side: str | None = None  # or else, the end at which the text lies
    text: int = 0  # its tokens on this rank
    image: int | None = None  # if given, all the tokens beyond so many are text
    heads: int = 0  # the module's, if xDiT is splitting sequences
    caches: bool = False  # it may have more keys than queries

    def exact(self, text: int) -> Spans:
        if self.side is None or not text:
            return self.spans
        return ((0, text),) if self.side == "first" else ((-text, None),)


class Site(Redirect):
    """The module's self-attention is the calls that cover its batch once. The rest is adapters'."""

    def __init__(
        self, layer: Layer, sequence: Sequence, read_mask: ReadMask, balance: Balance
    ) -> None:
        super().__init__()
        self.layer, self.sequence, self.balance = layer, sequence, balance
        self.reached = False
        self.projected = False  # stays False if one of diffusers' caches skips the layer
        self.detour: tuple[Dense, Ranks | None] | None = None  # where the next call came from
        self.stopwatch: Stopwatch | None = None
        self._read_mask = read_mask
        self._items = 0  # of the batch, that have been attended

    def sdpa(self, call: Call) -> torch.Tensor:
        dense, group = self.detour or (functools.partial(_sdpa.exact, call), None)
        if self.detour is None and call.query.dim() == 4 and self.layer.config is not None:
            self._require_all_heads(call.query.shape[1])
        self.detour = None
        if self.stopwatch is None:
            return self.attend(call, dense, group)
        return self.stopwatch.time(lambda: self.attend(call, dense, group), dense, call.query)

    def attend(self, call: Call, dense: Dense, group: Ranks | None = None) -> torch.Tensor:
        """Sparse if it can be, and otherwise on the kernel that the user chose."""
        self.reached, out = True, None
        if (layer := self._layer_for(call)) is not None:
            if group is None:
                text, image = self.sequence.text, self.sequence.image
                exact = self.sequence.exact(text if image is None else call.key.shape[-2] - image)
                out = _sdpa.sparse(call, layer._replace(text=exact), self._read_mask)
            else:
                out = self._over_ranks(call, layer, group)
        if out is not None:
            return out
        enclosed = any(isinstance(mode, Redirect) for mode in function_modes())
        with Exact() if enclosed else contextlib.nullcontext():
            return dense()

    def passed_by(self, cause: str, backend: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """Leave a call to the user's back end, and say why."""
        self.reached = True
        if self.layer.config is not None:
            warn_once(f"calls with {cause} run dense")
        self.layer.ran_dense()
        with Exact():
            if self.stopwatch is None:
                return backend(**kwargs)
            dense = functools.partial(backend, **kwargs)
            return self.stopwatch.time(dense, dense, kwargs["query"])

    def _require_all_heads(self, heads: int) -> None:
        if heads < self.sequence.heads and (self.sequence.side or self.sequence.spans):
            raise NotImplementedError(
                f"this rank attends with {heads} of {self.sequence.heads} heads, after an exchange "
                "such as xFuserLongContextAttention's that scatters the text; have the processor "
                "call xfuser.model_executor.layers.usp.USP"
            )

    def _layer_for(self, call: Call) -> Layer | None:
        q, k, layer = call.query, call.key, self.layer
        more_keys = -1 if q.is_nested or q.dim() < 3 else k.shape[-2] - q.shape[-2]
        if self._items >= max(self.sequence.batch, 1):
            if more_keys == 0 and layer.config is not None:
                warn_once("once a layer has attended over its batch, its further calls run dense")
            return None
        if more_keys < 0 or (more_keys > 0 and not self.sequence.caches):
            if layer.config is not None:
                warn_once("cross-attention runs dense, as do other calls with unequal lengths")
            layer.ran_dense()
            return None
        if layer.reuse is not None:
            layer = layer._replace(reuse=layer.reuse._replace(item=self._items))
        self._items += len(q)
        return layer

    def _over_ranks(self, call: Call, layer: Layer, group: Ranks) -> torch.Tensor | None:
        mask = call.attn_mask
        if call.dropout_p or call.is_causal or not (mask is None or is_key_padding(mask)):
            if layer.config is not None:
                warn_once("under Ulysses, calls with dropout or more than key padding run dense")
            layer = layer.dense()
        if layer.config is None:
            layer.ran_dense()
            return None
        return group.attend(call, layer, self.sequence, self.balance)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            self.projected = True
        return super().__torch_function__(func, types, args, kwargs)


def current_site() -> Site | None:
    """That of the running module, unless another mode, such as a layer skip's, comes before it."""
    modes = function_modes()
    return modes[-1] if modes and isinstance(modes[-1], Site) else None


@eager
def _ulysses_attend(
    call: Call, layer: Layer, sequence: Sequence, ranks: Group, balance: Balance
) -> torch.Tensor | None:
    group, mask = ranks.mesh.get_group(), call.attn_mask
    mine = call.key.shape[2], sequence.text
    counts = [mine] * dist.get_world_size(group)
    if not ranks.even:
        dist.all_gather_object(counts, mine, group)
    tokens, text = zip(*counts, strict=True)
    shares = Shares.of(tokens, text, first=sequence.side == "first")
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())][:, :1, :1]
        if mask.shape[3] == mine[0]:
            padded = F.pad(mask, (0, max(tokens) - mine[0])).contiguous()
            parts = [torch.empty_like(padded) for _ in tokens]
            dist.all_gather(parts, padded, group)
            mask = torch.cat([x[..., :n] for x, n in zip(parts, tokens, strict=True)], 3)
        mask = shares.in_order(mask, 3)
    return ulysses.attend(
        layer._replace(text=sequence.exact(sum(text))),
        *call[:3],
        group=group,
        shares=shares,
        balance=balance,
        attn_mask=mask,
        scale=call.scale,
    )
