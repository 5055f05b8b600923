"""diffusers' own transformers with small random weights, over 384 tokens of image or video."""

from typing import NamedTuple

import diffusers
import torch

from sparge_rocm import SpargeConfig

SPARSE = SpargeConfig(topk=0.1, block_m=64, block_n=64, fill=False, attention_sink=False)
TEXT, IMAGE = 70, 384  # the text is off the block grid

CHANNELS = {"in_channels": 4, "out_channels": 4}
WAN = {"text_dim": 8, "ffn_dim": 16, "num_layers": 2}
GRID = {"num_frames": 2, "height": 16, "width": 12}


def rope(heads):
    return heads["attention_head_dim"] - 8, 4, 4


def real_text(noise, tokens=TEXT):
    return (torch.arange(tokens) < torch.tensor([[11], [tokens]])).to(noise(1).device)


def video(noise, channels=4):
    return {"hidden_states": noise(2, channels, 2, 32, 24)}


def flux_tokens(noise, axes=3):
    ids = {"img_ids": noise(IMAGE, axes), "txt_ids": noise(TEXT, axes)}
    return {"hidden_states": noise(2, IMAGE, 4), **ids}


def wan(heads, noise):
    return diffusers.WanTransformer3DModel(**heads, **CHANNELS, **WAN), video(noise)


def vace(heads, noise):
    model = diffusers.WanVACETransformer3DModel(
        **heads, **CHANNELS, **WAN, vace_layers=[0], vace_in_channels=4
    )
    return model, {**video(noise), "control_hidden_states": noise(2, 4, 2, 32, 24)}


def animate(heads, noise):
    model = diffusers.WanAnimateTransformer3DModel(
        **heads,
        **WAN,
        in_channels=12,
        latent_channels=4,
        out_channels=4,
        image_dim=None,
        motion_encoder_channel_sizes={"4": 4, "8": 4},
        motion_encoder_size=8,
        motion_style_dim=4,
        motion_dim=4,
        motion_encoder_dim=4,
        face_encoder_hidden_dim=8,
        inject_face_latents_blocks=2,
    )
    driving = {"pose_hidden_states": noise(2, 4, 1, 32, 24)}
    return model, {**video(noise, 12), **driving, "face_pixel_values": noise(2, 3, 1, 8, 8)}


def skyreels(heads, noise):
    return diffusers.SkyReelsV2Transformer3DModel(**heads, **CHANNELS, **WAN), video(noise)


def chronoedit(heads, noise):
    return diffusers.ChronoEditTransformer3DModel(**heads, **CHANNELS, **WAN), video(noise)


def hunyuan(heads, noise):
    model = diffusers.HunyuanVideoTransformer3DModel(
        **heads,
        **CHANNELS,
        text_embed_dim=8,
        pooled_projection_dim=8,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        rope_axes_dim=rope(heads),
        guidance_embeds=False,
    )
    text = {"pooled_projections": noise(2, 8), "encoder_attention_mask": real_text(noise)}
    return model, {**video(noise), **text}


def hunyuan15(heads, noise):
    model = diffusers.HunyuanVideo15Transformer3DModel(
        **heads,
        **CHANNELS,
        num_layers=2,
        num_refiner_layers=1,
        patch_size=2,
        text_embed_dim=8,
        text_embed_2_dim=8,
        image_embed_dim=8,
        rope_axes_dim=rope(heads),
    )
    return model, {
        **video(noise),
        "encoder_attention_mask": real_text(noise),
        "encoder_hidden_states_2": noise(2, 40, 8),
        "encoder_attention_mask_2": real_text(noise, 40),
        "image_embeds": noise(2, 30, 8),
    }


def ltx(heads, noise):
    width = heads["num_attention_heads"] * heads["attention_head_dim"]
    model = diffusers.LTXVideoTransformer3DModel(
        **heads, **CHANNELS, cross_attention_dim=width, caption_channels=8, num_layers=2
    )
    text = {"encoder_attention_mask": real_text(noise)}
    return model, {"hidden_states": noise(2, IMAGE, 4), **text, **GRID}


def ltx2(heads, noise):
    width = heads["num_attention_heads"] * heads["attention_head_dim"]
    sizes = {**heads, **CHANNELS, "cross_attention_dim": width}
    model = diffusers.LTX2VideoTransformer3DModel(
        **sizes,
        **{f"audio_{name}": size for name, size in sizes.items()},
        caption_channels=8,
        num_layers=2,
        perturbed_attn=True,
    )
    audio = {"audio_hidden_states": noise(2, 200, 4), "audio_num_frames": 200}
    text = {"audio_encoder_hidden_states": noise(2, TEXT, 8)}
    return model, {"hidden_states": noise(2, IMAGE, 4), **audio, **text, **GRID}


def cosmos(heads, noise):
    model = diffusers.CosmosTransformer3DModel(
        **heads,
        **CHANNELS,
        num_layers=2,
        text_embed_dim=8,
        adaln_lora_dim=4,
        max_size=(4, 32, 32),
        concat_padding_mask=False,
    )
    return model, video(noise)


def mochi(heads, noise):
    model = diffusers.MochiTransformer3DModel(
        **heads,
        num_layers=2,
        pooled_projection_dim=16,
        in_channels=4,
        text_embed_dim=8,
        time_embed_dim=4,
    )
    torch.nn.init.normal_(model.pos_frequencies)
    return model, {**video(noise), "encoder_attention_mask": real_text(noise)}


def cogvideox(heads, noise):
    model = diffusers.CogVideoXTransformer3DModel(
        **heads,
        **CHANNELS,
        text_embed_dim=8,
        time_embed_dim=8,
        sample_height=32,
        sample_width=24,
        sample_frames=5,
        max_text_seq_length=TEXT,
        num_layers=2,
    )
    return model, {"hidden_states": noise(2, 2, 4, 32, 24)}


def minimax(heads, noise):
    model = diffusers.MiniMaxH3Transformer3DModel(
        **heads,
        hidden_size=16,
        num_layers=2,
        num_refiner_layers=1,
        ffn_dim=16,
        in_channels=1,
        audio_in_channels=4,
        text_dim=8,
        time_embed_hidden_dim=8,
        time_embed_dim=8,
        rope_freq_dim=2,
    )
    # Text, a keyframe, audio, and then the video.
    tags = torch.tensor([1, 0, 2, 0]).repeat_interleave(torch.tensor([TEXT, 130, 50, IMAGE - 130]))
    tags = tags.to(noise(1).device)
    kinds = ("video", "text", "audio")
    return model, {
        "hidden_states": noise(2, IMAGE, 4),
        "audio_hidden_states": noise(2, 50, 4),
        "timestep_indices": tags // 2,
        "token_tags": tags,
        "position_ids": noise(len(tags), 3),
        **{f"{kind}_indices": (tags == tag).nonzero()[:, 0] for tag, kind in enumerate(kinds)},
    }


def two_streams(heads):
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "num_layers": 1, "num_single_layers": 1}
    return {**heads, **sizes, "axes_dims_rope": rope(heads)}


def flux(heads, noise):
    model = diffusers.FluxTransformer2DModel(**two_streams(heads), pooled_projection_dim=8)
    return model, {**flux_tokens(noise), "pooled_projections": noise(2, 8)}


def flux2(heads, noise):
    model = diffusers.Flux2Transformer2DModel(**two_streams(heads), guidance_embeds=False)
    return model, {name: x if x.dim() == 3 else x[None] for name, x in flux_tokens(noise).items()}


def chroma(heads, noise):
    model = diffusers.ChromaTransformer2DModel(
        **two_streams(heads), approximator_hidden_dim=8, approximator_layers=1
    )
    mask = torch.nn.functional.pad(real_text(noise), (0, IMAGE), value=True)
    return model, {**flux_tokens(noise), "attention_mask": mask}


def chroma_as_its_pipeline_calls_it(heads, noise):
    model, inputs = chroma(heads, noise)
    return model, {**inputs, "attention_mask": inputs["attention_mask"].to(noise(1).dtype)}


def qwen(heads, noise):
    model = diffusers.QwenImageTransformer2DModel(
        **heads,
        in_channels=4,
        out_channels=1,
        num_layers=2,
        joint_attention_dim=8,
        axes_dims_rope=rope(heads),
    )
    text = {"encoder_hidden_states_mask": real_text(noise)}
    return model, {"hidden_states": noise(2, IMAGE, 4), "img_shapes": [[(1, 24, 16)]] * 2, **text}


def sd35(heads, noise):
    model = diffusers.SD3Transformer2DModel(
        **heads,
        **CHANNELS,
        sample_size=48,
        num_layers=2,
        joint_attention_dim=8,
        caption_projection_dim=heads["num_attention_heads"] * heads["attention_head_dim"],
        pooled_projection_dim=8,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    return model, {"hidden_states": noise(2, 4, 48, 32), "pooled_projections": noise(2, 8)}


def z_image(heads, noise):
    count = heads["num_attention_heads"]
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=count * heads["attention_head_dim"],
        n_layers=2,
        n_refiner_layers=1,
        n_heads=count,
        n_kv_heads=count,
        cap_feat_dim=8,
        axes_dims=list(rope(heads)),
        axes_lens=[256, 32, 32],
    )
    images, captions = list(noise(2, 4, 1, 48, 32)), [noise(11, 8), noise(TEXT, 8)]
    return model, {"x": images, "cap_feats": captions}


class Expected(NamedTuple):
    """Read from diffusers' source."""

    layers: list[str]
    exact: list[slice]  # the text and audio in their sequence; the first layer's, if they differ


BLOCKS = ["blocks.0.attn1", "blocks.1.attn1"]
ATTN = ["transformer_blocks.0.attn", "transformer_blocks.1.attn"]
ATTN1 = [f"{name}1" for name in ATTN]
TWO_STREAMS = ["transformer_blocks.0.attn", "single_transformer_blocks.0.attn"]
FIRST, LAST = [slice(TEXT)], [slice(IMAGE, None)]

FAMILIES = {
    wan: Expected(BLOCKS, []),
    vace: Expected(["vace_blocks.0.attn1", *BLOCKS], []),
    animate: Expected(BLOCKS, []),
    skyreels: Expected(BLOCKS, []),
    chronoedit: Expected(BLOCKS, []),
    hunyuan: Expected(TWO_STREAMS, LAST),
    hunyuan15: Expected(ATTN, LAST),
    ltx: Expected(ATTN1, []),
    ltx2: Expected(ATTN1, []),
    cosmos: Expected(ATTN1, []),
    mochi: Expected(ATTN1, LAST),
    cogvideox: Expected(ATTN1, FIRST),
    minimax: Expected(ATTN, [slice(TEXT), slice(200, 250)]),
    flux: Expected(TWO_STREAMS, FIRST),
    flux2: Expected(TWO_STREAMS, FIRST),
    chroma: Expected(TWO_STREAMS, FIRST),
    chroma_as_its_pipeline_calls_it: Expected(TWO_STREAMS, FIRST),
    qwen: Expected(ATTN, FIRST),
    sd35: Expected([ATTN[0], f"{ATTN[0]}2", ATTN[1]], LAST),
    z_image: Expected(["layers.0.attention", "layers.1.attention"], LAST),
}


def tiny(family, dim=16, device="cpu", dtype=torch.float32, heads=2):
    """A model of two layers, and a function that runs it at a timestep, with any other inputs."""
    torch.manual_seed(0)

    def noise(*shape):
        return torch.randn(shape).to(device, dtype)

    model, inputs = family({"num_attention_heads": heads, "attention_head_dim": dim}, noise)
    if family is not z_image:
        inputs["encoder_hidden_states"] = noise(2, TEXT, 8)

    def run(timestep=1, model=model, **changes):
        name = "t" if family is z_image else "timestep"
        timesteps = {name: torch.full((2,), timestep, device=device, dtype=dtype)}
        out = model(**{**inputs, **timesteps, **changes}, return_dict=False)
        return torch.cat([item.flatten() for part in out for item in part])

    return torch.nn.Module.to(model, device, dtype).eval(), run
