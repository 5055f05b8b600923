"""Which layers of a diffusion transformer attend over its image or video, and where its text is."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from sparge_rocm._core.config import Span, SpargeConfig

Spans = tuple[Span, ...]
Locate = Callable[[Mapping[str, Any]], Spans]
"""Finds the text and audio of the whole sequence from the transformer's arguments."""

Text = Literal["first", "last"] | Spans | Locate | None
"""Where a layer's sequence holds the tokens that stay exact."""

Path = str | re.Pattern[str]
"""Of modules. In a string, `*` stands for any part of one name."""


class Family(NamedTuple):
    layers: Mapping[Path, Text]
    falls: bool = True  # its timesteps, as opposed to running either way
    unpads: bool = False  # each batch item attends alone, without its text's padding
    squares_padding: bool = False  # its mask is the outer product of a padding mask with itself
    caches: bool = False  # the keys of reference images may follow its text's
    skips: bool = False  # guidance may leave out a layer's attention, but not its projections


def _captions(arguments: Mapping[str, Any]) -> Spans:
    """Z-Image's. Each item has an image and a caption of its own, both padded to 32 tokens."""

    def padded(tokens: int) -> int:
        return tokens + -tokens % 32

    images, captions = arguments["x"], arguments["cap_feats"]
    if isinstance(images[0], list):  # with several images an item, the captions come first
        return ((0, max(sum(padded(len(x)) for x in item) for item in captions)),)
    patch = arguments.get("patch_size", 2) ** 2 * arguments.get("f_patch_size", 1)
    starts = [padded(image[0].numel() // patch) for image in images]
    if len(set(starts)) == 1:  # a compiled block then serves captions of any length
        return ((starts[0], None),)
    spans = [(start, start + padded(len(x))) for start, x in zip(starts, captions, strict=True)]
    return tuple(dict.fromkeys(spans))


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="The places of this model's text and audio are read on the host. With fullgraph=True, "
    "compile the blocks, or pass what torch.compile returns to patch."
)
def _indexed(arguments: Mapping[str, Any]) -> Spans:
    """MiniMax-H3's, whose caller lays the sequence out."""
    places = torch.cat([arguments["text_indices"], arguments["audio_indices"]]).cpu()
    exact = torch.zeros(len(arguments["position_ids"]) + 2, dtype=torch.bool, device="cpu")
    exact[1:-1][places] = True
    return tuple(map(tuple, exact.diff().nonzero().view(-1, 2).tolist()))


def _two_streams(text: Text) -> dict[Path, Text]:
    return {"transformer_blocks.*.attn": text, "single_transformer_blocks.*.attn": text}


_ATTN, _ATTN1 = "transformer_blocks.*.attn", "transformer_blocks.*.attn1"
_WAN = Family({"blocks.*.attn1": None})

FAMILIES = {
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": Family({"vace_blocks.*.attn1": None, "blocks.*.attn1": None}),
    "WanAnimateTransformer3DModel": _WAN,
    "SkyReelsV2Transformer3DModel": _WAN,
    "ChronoEditTransformer3DModel": _WAN,
    "HunyuanVideoTransformer3DModel": Family(_two_streams("last")),
    "HunyuanVideo15Transformer3DModel": Family({_ATTN: "last"}, squares_padding=True),
    "LTXVideoTransformer3DModel": Family({_ATTN1: None}),
    "LTX2VideoTransformer3DModel": Family({_ATTN1: None}, skips=True),
    "CosmosTransformer3DModel": Family({_ATTN1: None}),
    "MochiTransformer3DModel": Family({_ATTN1: "last"}, falls=False, unpads=True),
    "CogVideoXTransformer3DModel": Family({_ATTN1: "first"}),
    "MiniMaxH3Transformer3DModel": Family({_ATTN: _indexed}, falls=False),
    "FluxTransformer2DModel": Family(_two_streams("first")),
    "Flux2Transformer2DModel": Family(_two_streams("first"), caches=True),
    "ChromaTransformer2DModel": Family(_two_streams("first"), squares_padding=True),
    "QwenImageTransformer2DModel": Family({_ATTN: "first"}),
    "SD3Transformer2DModel": Family({_ATTN: "last", "transformer_blocks.*.attn2": None}),
    "ZImageTransformer2DModel": Family({"layers.*.attention": _captions}, falls=False),
}


def known_family(model: torch.nn.Module) -> Family | None:
    """That of its class, or of the nearest base class that has one."""
    names = (kind.__name__ for kind in type(model).__mro__)
    return next((FAMILIES[name] for name in names if name in FAMILIES), None)


def family_of(model: torch.nn.Module, layers: object = None, text: object = "auto") -> Family:
    """The model's row, with the `layers` and `text` that the user gave in place of its own."""
    known, kind = known_family(model), type(model).__name__
    if layers is None:
        if known is None:
            raise NotImplementedError(
                f"model is a {kind}, which is none of {', '.join(FAMILIES)}. Name its "
                'self-attention and where that has the text, as in layers="blocks.*.attn", '
                'text="first"; or use sparge_rocm.integrations.redirect_sdpa.'
            )
        if _is_auto(text):
            return known
        layers = list(known.layers)
    if isinstance(layers, Mapping):
        if not _is_auto(text):
            raise ValueError(f"text={text!r} has no effect, since layers gives each path its own")
        places = {_path(path): _text(f"layers[{path!r}]", x) for path, x in layers.items()}
    else:
        many = isinstance(layers, Iterable) and not isinstance(layers, str)
        paths = [_path(path) for path in (layers if many else [layers])]  # type: ignore[attr-defined]
        if not _is_auto(text):
            places = dict.fromkeys(paths, _text("text", text))
        else:
            places = {path: _known_text(model, known, path) for path in paths}
    if not places:
        raise ValueError(f'layers={layers!r} names nothing; give paths such as "blocks.*.attn"')
    for path in places:
        if not any(_matches(path, name) for name in modules_by_path(model)):
            raise ValueError(
                f"layers names {path!r}, which is no module of {kind}; use paths from "
                'model.named_modules(), with * for a number, as in "blocks.*.attn"'
            )
    return (known or Family({}, falls=False))._replace(layers=places)


def attention_modules(
    model: torch.nn.Module, family: Family
) -> dict[str, tuple[torch.nn.Module, Text]]:
    """{path: (module, its text)} for the family's layers, in the model's own order."""
    found: dict[str, tuple[torch.nn.Module, Text]] = {}
    for name, module in modules_by_path(model).items():
        if texts := [text for path, text in family.layers.items() if _matches(path, name)]:
            if outer := next((x for x in found if name.startswith(f"{x}.")), None):
                raise ValueError(f"layers names both {outer!r} and {name!r} in it; name only one")
            found[name] = module, texts[0]
    if not found:
        raise NotImplementedError(
            f"model is a {type(model).__name__} without modules named "
            f"{' or '.join(map(str, family.layers))}; patch it before wrapping its blocks, or give "
            "their paths as layers="
        )
    return found


def modules_by_path(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Its submodules, by the paths that they would have without `torch.compile`."""
    return {
        path.replace("._orig_mod", "").removeprefix("_orig_mod."): module
        for path, module in uncompiled(model).named_modules()
        if path
    }


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Also without the wrapper that some of xDiT's pipelines put round it."""
    module = getattr(module, "_orig_mod", module)
    wrapped = "xFuserTransformerBaseWrapper" in (kind.__name__ for kind in type(module).__mro__)
    return module.get_submodule("module") if wrapped else module


def _matches(path: Path, name: str) -> bool:
    if isinstance(path, re.Pattern):
        return path.fullmatch(name) is not None
    return path.count(".") == name.count(".") and fnmatch.fnmatchcase(name, path)


def _known_text(model: torch.nn.Module, known: Family | None, path: Path) -> Text:
    """What the row says of these modules, if it says the same of all."""
    rows = {} if known is None else known.layers
    texts = {
        next((text for row, text in rows.items() if _matches(row, name)), "auto")
        for name in modules_by_path(model)
        if _matches(path, name)
    }
    if "auto" in texts or len(texts) > 1:
        raise ValueError(
            f"layers names {path!r}, so say where its sequence has the text, which stays exact: "
            'text="first", "last", spans such as [(0, 256)], or None if it has none'
        )
    return texts.pop() if texts else None  # type: ignore[return-value]


def _is_auto(text: object) -> bool:
    return isinstance(text, str) and text == "auto"


def _path(path: object) -> Path:
    if not isinstance(path, str | re.Pattern):
        raise TypeError(
            f'layers holds {path!r}; give paths such as "blocks.*.attn", or compiled regular '
            "expressions"
        )
    return path


def _text(argument: str, text: Any) -> Text:
    if text is None or (isinstance(text, str) and text in ("first", "last")):
        return text  # type: ignore[return-value]
    try:
        return tuple(SpargeConfig(dense_tokens=text).dense_tokens)
    except (TypeError, ValueError):
        raise ValueError(
            f'{argument}={text!r} must be "first", "last", None, or (start, stop) spans of tokens '
            "such as [(0, 256)]"
        ) from None
