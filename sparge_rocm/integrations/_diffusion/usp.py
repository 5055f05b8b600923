"""Catch the calls that xDiT's models give to `USP`, its Ulysses and ring attention.

Its back ends are a closed list, and run after its exchange has fixed each rank's heads. So a sparse
call leaves before that, and a dense one goes on untouched.
"""

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from sparge_rocm._core.util import warn_once
from sparge_rocm.distributed._balance import Balance
from sparge_rocm.distributed._joint import Shares, within
from sparge_rocm.distributed._shards import eager
from sparge_rocm.integrations._diffusion import ulysses
from sparge_rocm.integrations._diffusion.site import Sequence, current_site
from sparge_rocm.integrations._layers import Layer
from sparge_rocm.integrations._sdpa import Call

_MODULE = "xfuser.model_executor.layers.usp"
_JOINT = ("joint_query", "joint_key", "joint_value")
_KNOWN = (
    *("query", "key", "value", "dropout_p", "is_causal", "attention_kwargs", "kv_head_repeat"),
    *(*_JOINT, "joint_strategy", "attn_layer", "head_balance_layer", "combine_qkv_a2a", "backend"),
)

_originals: dict[Any, Any] = {}  # a copy of each function that is caught


def wrap() -> None:
    """Models hold these functions themselves, so their code is replaced, and not their names."""
    if _originals or (usp := sys.modules.get(_MODULE)) is None:
        return
    for function in (usp.USP, *filter(None, [getattr(usp, "attention", None)])):
        original = types.FunctionType(
            function.__code__, function.__globals__, argdefs=function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        _originals[function] = function.__wrapped__ = original
        function.__code__, function.__defaults__ = _forward.__code__, None
        function.__kwdefaults__ = {"_to": _catching(original, function is usp.USP)}


def unwrap() -> None:
    while _originals:
        function, original = _originals.popitem()
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(function, name, getattr(original, name))
        del function.__wrapped__


def _forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


def sequence_ranks() -> int:
    """Over how many xDiT splits a sequence; 1 if it is not running."""
    if not _originals:
        return 1
    from xfuser.core import distributed

    running = distributed.model_parallel_is_initialized()
    return distributed.get_sequence_parallel_world_size() if running else 1


def refuse_pipefusion() -> None:
    from xfuser.core import distributed

    if not distributed.runtime_state_is_initialized():
        return
    state = distributed.get_runtime_state()
    if (stages := state.parallel_config.pp_degree) > 1 or state.num_pipeline_patch > 1:
        raise NotImplementedError(
            f"pipefusion_parallel_degree={stages} with {state.num_pipeline_patch} patches attends "
            "from part of the image to stale keys, in layers that each stage numbers anew; use "
            "ulysses_degree, ring_degree or use_cfg_parallel"
        )


def _catching(original: Callable[..., Any], parallel: bool) -> Callable[..., Any]:
    names = tuple(inspect.signature(original).parameters)

    def caught(*args: Any, **kwargs: Any) -> Any:
        if (site := current_site()) is None:
            return original(*args, **kwargs)
        refuse_pipefusion()
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if cause := _obstacle(given):
            return site.passed_by(cause, original, given)
        extras = given.get("attention_kwargs") or {}
        strategy, length = given.get("joint_strategy"), extras.get("valid_kv_len")
        joint = tuple(given[name] for name in _JOINT) if strategy else ()
        ranks = None
        if (count := sequence_ranks() if parallel else 1) > 1 or joint or length is not None:
            ranks = _Ranks(count, joint, strategy == "front", length)
        site.detour = functools.partial(original, **given), ranks
        return F.scaled_dot_product_attention(
            given["query"],
            given["key"],
            given["value"],
            extras.get("attn_mask"),
            given.get("dropout_p", 0.0),
            given.get("is_causal", False),
            enable_gqa=given.get("kv_head_repeat", 1) > 1,
        )

    return caught


def _obstacle(given: dict[str, Any]) -> str | None:
    """What only xDiT's own back ends can honour."""
    extras = given.get("attention_kwargs") or {}
    for name, value in given.items():
        if name not in _KNOWN and value is not None and value is not False:
            return f"xDiT's {name}"
    if extras.get("ulysses_extra_inputs") or extras.get("vsa_h3_metadata") is not None:
        return "a sparse attention that the model was trained with"
    described = extras.get("attn_mask") is not None or extras.get("valid_kv_len") is not None
    if extras.get("indices_k") is not None and not described:
        return "packed keys"
    if given.get("joint_strategy"):
        if described:
            return "both joint tensors and padding"
        if given["joint_query"].shape[2] != given["joint_key"].shape[2]:
            return "unequal numbers of joint queries and keys"
    return None


def _frames(image: int) -> int:
    """How many frames a rank's tokens are strips of. Most models split the video as a whole."""
    from xfuser.core.distributed import get_runtime_state

    state = get_runtime_state()
    if not (getattr(state, "cogvideox", False) or getattr(state, "consisid", False)):
        return 1
    (strip,) = getattr(state, "pp_patches_token_num", None) or [0]
    if not strip or image % strip:
        raise ValueError(
            f"this rank has {image} tokens of video, and xDiT's runtime state says {strip} a "
            "frame; call its set_video_input_parameters, so that their order is known"
        )
    return image // strip


class _Ranks(NamedTuple):
    """Those of one call. Each holds as many tokens."""

    ranks: int
    joint: tuple[torch.Tensor, ...]  # the whole text's q, k and v, if it was not split
    front: bool
    length: int | None  # later tokens are padding

    @eager
    def attend(
        self, call: Call, layer: Layer, sequence: Sequence, balance: Balance
    ) -> torch.Tensor | None:
        from xfuser.model_executor.layers import usp

        q, k, v = call[:3]
        if self.joint:
            pairs = zip(call[:3], self.joint, strict=True)
            q, k, v = (torch.cat(pair[::-1] if self.front else pair, 2) for pair in pairs)
            side = "first" if self.front else "last"
            sequence = sequence._replace(side=side, text=self.joint[0].shape[2])
        tokens, text = [q.shape[2]] * self.ranks, [sequence.text] * self.ranks
        frames = _frames(tokens[0] - text[0]) if self.ranks > 1 else 1
        shares = Shares.of(tokens, text, sequence.side == "first", bool(self.joint), frames)
        length = shares.length if self.length is None else self.length
        words = sequence.text if self.joint else sum(text)
        words -= shares.length - length if sequence.side == "last" else 0
        layer = layer._replace(text=sequence.exact(max(words, 0)))

        mask, group, ring = call.attn_mask, None, None
        if self.ranks > 1:
            groups = usp.PROCESS_GROUP
            group = groups.ULYSSES_PG
            if usp.get_ring_parallel_world_size() > 1:
                ring = _Ring.of(groups.RING_PG, shares, layer, words if self.joint else 0)
        pads = mask is not None or length < shares.length
        if (pads and ring) or not shares.runs[-1][-1].start <= length <= shares.length:
            warn_once("calls with padding run dense in a ring, or if several ranks hold it")
            layer.ran_dense()
            return None
        if mask is not None:
            mask = mask[(None,) * (4 - mask.dim())][:, :1, :1]
            mask = shares.in_order(F.pad(mask, (0, shares.length - mask.shape[3])), 3)[..., :length]

        # Some models add heads of zeros, so that the ranks divide them.
        extra = max(0, q.shape[1] - sequence.heads) if sequence.heads else 0
        if extra:
            q, k, v = (x[:, :-extra] for x in (q, k, v))
        out = ulysses.attend(
            layer,
            q,
            k,
            v,
            group=group,
            shares=shares if ring is None else ring.shard(0),
            balance=balance,
            attn_mask=mask,
            length=length if ring is None else None,
            ring=ring,
        )
        return F.pad(out, (0, 0, 0, 0, 0, extra)) if extra and out is not None else out


class _Ring(NamedTuple):
    """xDiT's ring passes K and V round, and merges the results of its steps by their lse."""

    group: dist.ProcessGroup
    shares: Shares  # of all ranks, of which each place in the ring has several under Ulysses
    repeated: int  # text tokens that every place holds

    @classmethod
    def of(cls, group: dist.ProcessGroup, shares: Shares, layer: Layer, repeated: int) -> "_Ring":
        if layer.log is not None and layer.log.records:
            raise NotImplementedError(
                f"record needs whole sequences, which ring_degree={dist.get_world_size(group)} "
                "gives no rank; record with ring_degree=1, and then use the configs with any"
            )
        return cls(group, shares, repeated)

    def shard(self, step: int) -> Shares:
        """The tokens whose keys this rank has at that step."""
        places = dist.get_world_size(self.group)
        place, size = (dist.get_rank(self.group) - step) % places, len(self.shares.runs) // places
        return self.shares.among(slice(place * size, (place + 1) * size))

    def attend(
        self, layer: Layer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        from xfuser.model_executor.layers.usp import ring_attn

        steps = itertools.count()
        return ring_attn(lambda *qkv, **_: self._step(layer, next(steps), *qkv), q, k, v)

    def _step(
        self, layer: Layer, step: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows, columns = self.shard(0).held, self.shard(step).held
        if step and self.repeated:  # those keys count once
            if first := columns[0] in rows:
                k, v = k[:, :, self.repeated :], v[:, :, self.repeated :]
            else:
                k, v = k[:, :, : -self.repeated], v[:, :, : -self.repeated]
            columns = columns[1:] if first else columns[:-1]
        whole = layer.full_config()
        assert whole is not None
        exact = (within(whole.dense_tokens, self.shares.length, x) for x in (rows, columns))
        config = replace(
            whole,
            dense_tokens=sorted(set(itertools.chain(*exact))),
            attention_sink=whole.attention_sink and columns[0].start == 0,
            keep_diagonal=whole.keep_diagonal and step == 0,
        )
        reuse = layer.reuse and layer.reuse._replace(layer=f"{layer.reuse.layer}, step {step}")
        layer = layer._replace(config=config, text=None, reuse=reuse)
        masks: dict[str, Any] = {"attn_mask": None, "is_causal": False, "scale": None}
        return layer.run(q, k, v, layer.sparse_config(q, k, v, masks), masks, return_lse=True)
