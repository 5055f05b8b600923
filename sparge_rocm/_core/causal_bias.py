"""torch's `causal_upper_left` and `causal_lower_right`.

They return a tensor whose shape and values mean nothing, so it must never be read as a mask.
"""

from typing import Any


def is_causal_bias(mask: object) -> bool:
    return type(mask).__name__ == "CausalBias"  # importing it would load the compiler


def fits(bias: Any, seq_q: int, seq_k: int) -> bool:
    return bool(bias.seq_len_q == seq_q and bias.seq_len_kv == seq_k)


def alignment(bias: Any) -> str:
    return "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"


def check(bias: Any, seq_q: int, seq_k: int, is_causal: object, align: object) -> None:
    if is_causal is not False or align not in ("top_left", alignment(bias)):
        raise ValueError(
            f"attn_mask is a CausalBias, which means is_causal=True, align={alignment(bias)!r}, "
            f"but the call also has is_causal={is_causal!r}, align={align!r}; pass one or the other"
        )
    if not fits(bias, seq_q, seq_k):
        raise ValueError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but the call has {seq_q} and {seq_k}"
        )
