"""Tiny transformers models with random weights, and inputs for them."""

import torch
import transformers

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GQA = {"num_key_value_heads": 1, "head_dim": 16}
MODELS = {
    "llama": GQA,
    "mistral": {**GQA, "sliding_window": 100},
    "gemma2": {**GQA, "sliding_window": 100, "attn_logit_softcapping": 1.0},
    "gpt_oss": {**GQA, "sliding_window": 100, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {
        **GQA,
        "attention_chunk_size": 70,
        "moe_layers": [],
        "intermediate_size_mlp": 8,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "bert": {"max_position_embeddings": 1024},
    "modernbert": {"local_attention": 100, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 2},
    "bloom": {},
}


def tiny(kind, implementation="sparge", auto=transformers.AutoModel, **changes):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **MODELS.get(kind, {}), **changes})
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation=implementation).eval()


def batch(*spans, tokens=300, device="cpu"):
    """Token ids, and the attention_mask that keeps start..stop of each item."""
    columns = torch.arange(tokens)
    mask = torch.stack([(columns >= start) & (columns < stop) for start, stop in spans]).long()
    ids = torch.randint(3, 99, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def states(model, inputs, **more):
    """Of the real tokens."""
    if model.config.is_encoder_decoder:
        more.update({f"decoder_{name}": x for name, x in inputs.items()})
    return model(**inputs, **more).last_hidden_state[inputs["attention_mask"].bool()]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)
