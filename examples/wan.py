"""Generate a video with Wan 2.1 and sparse attention.

python examples/wan.py --prompt "A heron lands on a misty lake"   # needs a GPU; writes wan.gif
python examples/wan.py --tiny --compare                           # random weights, on the CPU

It needs `pip install diffusers transformers`, and for the real model also `accelerate` and `ftfy`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.utils import export_to_gif

import sparge_rocm


def pretrained(name: str, prompt: str) -> tuple[WanPipeline, dict[str, Any]]:
    vae = AutoencoderKLWan.from_pretrained(name, subfolder="vae", dtype=torch.float32)
    pipeline = WanPipeline.from_pretrained(name, vae=vae, dtype=torch.bfloat16)
    return pipeline.to("cuda"), {"prompt": prompt, "height": 480, "width": 832, "num_frames": 81}


def tiny() -> tuple[WanPipeline, dict[str, Any]]:
    """Wan's architecture with random weights, and a random prompt. Its video is noise."""
    torch.manual_seed(0)
    transformer = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, text_dim=32, ffn_dim=32, num_layers=3
    )
    vae = AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = WanPipeline(
        tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=transformer
    )
    prompt, negative = torch.randn(2, 1, 8, 32)
    text = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    return pipeline, {**text, "height": 256, "width": 256, "num_frames": 5}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("--prompt", default="A heron lands on a misty lake at sunrise")
    parser.add_argument("--steps", type=int, help="default: 50, or 5 with --tiny")
    parser.add_argument("--topk", type=float, help="keep this share of blocks (default: by mass)")
    parser.add_argument("--report", action="store_true", help="print each layer's density")
    parser.add_argument("--compare", action="store_true", help="also run dense, and show both")
    parser.add_argument("--tiny", action="store_true", help="a small random model on the CPU")
    parser.add_argument("--output", default="wan.gif")
    args = parser.parse_args(arguments)
    if not args.tiny and not torch.cuda.is_available():
        parser.error("the real model needs a GPU; try --tiny")

    pipeline, request = tiny() if args.tiny else pretrained(args.model, args.prompt)
    request["num_inference_steps"] = args.steps or (5 if args.tiny else 50)
    # The default rule would leave a video as small as the tiny one dense.
    topk = 0.4 if args.tiny and args.topk is None else args.topk

    # The first steps lay out the scene, so an error there changes the whole video.
    settings = {"topk": topk, "dense_steps": 0.2, "dense_layers": [0]}
    request["output_type"] = "pt"
    if args.compare:
        found = sparge_rocm.integrations.compare(pipeline, request, **settings)
        print(found)
        found.save_picture(Path(args.output).with_suffix(".png"))
        video = found.sparse.frames[0]
    else:
        layers = sparge_rocm.integrations.diffusers.patch(pipeline, report=args.report, **settings)
        video = pipeline(**request, generator=torch.Generator().manual_seed(0)).frames[0]
        for name, density in layers.densities.items() if args.report else ():
            print(f"{name}: {density:.0%} of blocks kept")

    pixels = video.float().cpu().permute(0, 2, 3, 1).numpy()
    print(
        "wrote", export_to_gif(pipeline.video_processor.numpy_to_pil(pixels), args.output, fps=16)
    )


if __name__ == "__main__":
    main()
