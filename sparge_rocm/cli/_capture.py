"""Real Q, K and V: what a language or video model hands to attention, after RoPE."""

import contextlib
import math
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TypedDict

import torch
from tqdm import tqdm

from sparge_rocm.cli import _clip

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_VIDEO_MODEL = "facebook/vjepa2-vitl-fpc64-256"

_IMPLEMENTATION = "sparge_rocm_capture"
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_*", "*.index.json"),
    *("model*.safetensors", "pytorch_model*.bin"),
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.*"),
)


class Activations(TypedDict):
    q: torch.Tensor  # [B, Hq, S, D]
    k: torch.Tensor  # [B, Hk, S, D]
    v: torch.Tensor
    causal: bool
    scale: float | None


class _Finished(Exception):
    """Ends the forward pass at the last layer that is wanted."""


def capture(model: str, layer: int, tokens: int) -> Activations:
    """One layer's contiguous fp32 activations on the CPU. Later layers are not run."""
    return capture_layers(model, [layer], tokens)[layer]


def capture_layers(
    model: str, layers: Collection[int], tokens: int, device: str = "cpu"
) -> dict[int, Activations]:
    transformers = _import_transformers()
    _check_request(model, layers, tokens)
    input_ids = _tokenize(transformers.AutoTokenizer.from_pretrained(model), tokens)
    return _run(model, layers, device, input_ids, {"use_cache": False}, {})


def capture_video(
    model: str, clip: Path, layer: int | None, tokens: int, device: str = "cpu"
) -> tuple[int, Activations]:
    """A layer of V-JEPA 2's encoder, by default the middle one, on at most so many tokens."""
    config = _config_of(model)
    if config.model_type != "vjepa2":
        raise ValueError(
            f"{model} is a {config.model_type} model, but --video runs V-JEPA 2, such as "
            f"{DEFAULT_VIDEO_MODEL}. Save its q, k and v and pass them as --qkv."
        )
    layer = (config.num_hidden_layers - 1) // 2 if layer is None else layer
    _check_layers(model, [layer], config.num_hidden_layers)
    steps = _clip.FRAMES // config.tubelet_size
    if tokens < steps:
        raise ValueError(f"tokens={tokens} is out of range: a clip gives at least {steps}")
    pixels = math.isqrt(tokens // steps) * config.patch_size
    frames = _clip.read(clip, pixels)
    found = _run(model, [layer], device, frames, {"skip_predictor": True}, {"crop_size": pixels})
    return layer, found[layer]


def _run(
    model: str,
    layers: Collection[int],
    device: str,
    inputs: torch.Tensor,
    arguments: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> dict[int, Activations]:
    """`arguments` go to the forward pass, and `settings` to the model's config."""
    transformers = _import_transformers()
    with tqdm(desc=f"Running {model}", total=max(layers), unit="layer", leave=False) as progress:
        recorder = _Recorder(transformers.AttentionInterface()["sdpa"], layers, progress)
        transformers.AttentionInterface.register(_IMPLEMENTATION, recorder)
        masks = transformers.AttentionMaskInterface
        masks.register(_IMPLEMENTATION, masks()["sdpa"])
        network = transformers.AutoModel.from_pretrained(
            model,
            attn_implementation=_IMPLEMENTATION,
            dtype=torch.float32 if device == "cpu" else "auto",
            **settings,
        )
        with torch.no_grad(), contextlib.suppress(_Finished):
            network.to(device)(inputs.to(device), **arguments)
    if len(recorder.recorded) < len(set(layers)):
        raise ValueError(
            f"{model} did not pass layer {max(layers)} through transformers' attention interface. "
            "Save its q, k and v yourself and pass the file as --qkv."
        )
    return recorder.recorded


def files_of(model: str) -> list[Path]:
    """What transformers may read of a model that is given as a folder."""
    return [path for pattern in _MODEL_FILES for path in Path(model).glob(pattern)]


def limits(model: str) -> tuple[int, int]:
    """The model's number of layers, and the most tokens that it takes."""
    config = _config_of(model).get_text_config()
    if not hasattr(config, "vocab_size"):
        raise ValueError(f"{model} does not read text. Save its q, k and v and pass them as --qkv.")
    return config.num_hidden_layers, getattr(config, "max_position_embeddings", None) or sys.maxsize


def _config_of(model: str) -> Any:
    try:
        return _import_transformers().AutoConfig.from_pretrained(model)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"Cannot load {model} as a folder or from the hub: {reason}") from error


class _Recorder:
    """An attention function for transformers. It numbers layers as the integration does."""

    def __init__(self, attention: Any, layers: Collection[int], progress: Any) -> None:
        self.recorded: dict[int, Activations] = {}
        self._attention, self._layers, self._progress = attention, layers, progress
        self._layer = 0

    def __call__(
        self, module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **more: Any
    ) -> Any:
        if getattr(module, "layer_idx", None) is not None:
            self._layer = module.layer_idx
        if self._layer in self._layers:
            if mask is not None:
                raise ValueError(
                    f"Layer {self._layer} uses a mask that is not plain causal, such as a sliding "
                    "window. Choose another layer or fewer tokens."
                )
            saved = [x.to("cpu", torch.float32).contiguous() for x in (q, k, v)]
            causal = bool(getattr(module, "is_causal", True))
            self.recorded[self._layer] = Activations(
                q=saved[0], k=saved[1], v=saved[2], causal=causal, scale=more.get("scaling")
            )
        if self._layer == max(self._layers):
            raise _Finished
        self._layer += 1
        self._progress.update()
        return self._attention(module, q, k, v, mask, **more)


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise RuntimeError(
            "Running a model needs transformers: `pip install transformers`, or pass saved "
            "tensors as --qkv."
        ) from error
    transformers.utils.logging.disable_progress_bar()
    return transformers


def _check_layers(model: str, layers: Collection[int], depth: int) -> None:
    for layer in layers:
        if not 0 <= layer < depth:
            raise ValueError(f"layer={layer} does not exist: {model} has layers 0 to {depth - 1}")


def _check_request(model: str, layers: Collection[int], tokens: int) -> None:
    depth, longest = limits(model)
    _check_layers(model, layers, depth)
    if not 1 <= tokens <= longest:
        raise ValueError(f"tokens={tokens} is out of range: {model} takes 1 to {longest}")


def _tokenize(tokenizer: Any, tokens: int) -> torch.Tensor:
    """The start of Python's language reference, as [1, tokens].

    Its topics quote each other. A repeat would make attention look sparser than it is on prose.
    """
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    ids = tokenizer("\n\n".join(paragraphs), verbose=False).input_ids
    if len(ids) < tokens:
        raise ValueError(f"tokens={tokens} is more than the sample text's {len(ids)}")
    return torch.tensor([ids[:tokens]])
