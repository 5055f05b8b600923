"""Per-layer configs in a JSON file that people may edit."""

import difflib
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sparge_rocm._core import checks
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.files import write_files

_FORMAT = "sparge_rocm configs"
_VERSION = 2
_HEADER = ("format", "version", "layers")
# A file holds every field, so that it means the same whatever the defaults become. A new field
# needs a new version, and a value to give it in older files.
_FIELDS = (
    "topk",
    "cdf",
    "predictor",
    "fill",
    "sim_threshold",
    "smooth_k",
    "attention_sink",
    "keep_diagonal",
    "dense_tokens",
    "min_tokens",
    "block_m",
    "block_n",
    "pipeline",
    "pv_skip",
    "pv_threshold",
    "quant",
    "fidelity",
    "regroup",
)
# Version 1's thresholds were calibrated on tokens in their own order.
_SINCE_VERSION_2 = {"fidelity": None, "regroup": False}
_INFINITY = "inf"  # JSON has no number for it

FilePath = str | os.PathLike[str]


def save_configs(configs: Mapping[str, SpargeConfig], path: FilePath) -> None:
    """Write {layer name: config} as JSON. An existing file is replaced whole or not at all."""
    if not isinstance(configs, Mapping):
        raise TypeError(
            f"configs is a {type(configs).__name__}; it must be a dict, {{layer: SpargeConfig}}"
        )
    layers = ",\n".join(_layer_text(name, config) for name, config in configs.items())
    header = f'  "format": "{_FORMAT}",\n  "version": {_VERSION},\n'
    file = _path(path)
    if file.exists() and not file.is_file():
        raise ValueError(f"path={str(path)!r} is not a regular file; name the JSON file to write")
    write_files({file: f'{{\n{header}  "layers": {{\n{layers}\n  }}\n}}\n'.encode()})


def load_configs(path: FilePath) -> dict[str, SpargeConfig]:
    """Read {layer name: config}. A damaged, mistyped or newer file raises `ValueError`."""
    data = _path(path).read_bytes()
    try:
        version, layers = _contents(_parse(data))
        return {name: _config(name, fields, version) for name, fields in layers.items()}
    except ValueError as error:
        raise ValueError(f"Cannot load configs from {path}: {error}") from None


def _path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
    return Path(path)


def _layer_text(name: str, config: SpargeConfig) -> str:
    """One line a field, however many heads there are."""
    if not isinstance(name, str):
        raise TypeError(f"the layer name {name!r} must be a str, as JSON's keys are; use str(name)")
    if not isinstance(config, SpargeConfig):
        raise TypeError(f"configs[{name!r}] must be a SpargeConfig, not {type(config).__name__}")
    values = {field: _substitute(getattr(config, field), math.inf, _INFINITY) for field in _FIELDS}
    # `default` is for numpy's integers, which a config accepts.
    lines = [f'      "{field}": {json.dumps(x, default=int)}' for field, x in values.items()]
    return f"    {json.dumps(name)}: {{\n" + ",\n".join(lines) + "\n    }"


def _substitute(value: object, old: object, new: object) -> Any:
    if isinstance(value, list | tuple):
        return [new if item == old else item for item in value]
    return new if value == old else value


def _parse(data: bytes) -> object:
    """Given bytes, `json` recognises byte-order marks and UTF-16, which Windows editors write."""
    if not data.strip():
        raise ValueError("the file is empty")
    try:
        return json.loads(data, object_pairs_hook=_without_duplicates, parse_float=_number)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not text; it must be JSON in UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a config file") from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        near = line[max(0, error.colno - 30) : error.colno + 30].strip()
        where = f"line {error.lineno}, column {error.colno}, near {near!r}"
        if not error.doc[error.pos :].strip():
            raise ValueError(f"it is cut short at {where}") from None
        raise ValueError(
            f"it is not valid JSON at {where}: {error.msg}. JSON has double quotes, true, false "
            "and null, and no comments or trailing commas."
        ) from None


def _number(text: str) -> float:
    """To JSON, and to the tools that rewrite it, 128.0 is 128."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object; keep only one")
        result[key] = value
    return result


def _contents(document: object) -> tuple[int, dict[str, object]]:
    """The format's version, and the layers."""
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError(f'it lacks "format": "{_FORMAT}", which save_configs writes at the top')
    if document["format"] != _FORMAT:
        found = json.dumps(document["format"])[:80]  # which spells out what cannot be seen
        raise ValueError(f'its "format" is {found}; it must be "{_FORMAT}"')
    version = document.get("version")
    if not checks.is_integer(version) or document["version"] < 1:
        raise ValueError(
            f'its "version" is {json.dumps(version)}; it must be a number from 1 to {_VERSION}'
        )
    if document["version"] > _VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than the version {_VERSION} "
            "that this release reads; upgrade sparge_rocm"
        )
    require_keys("the file", document, _HEADER)
    return document["version"], _object('"layers"', document["layers"])


def _config(name: str, saved: object, version: int) -> SpargeConfig:
    subject = f"layer {name!r}"
    fields = _object(subject, saved)
    if version == 1:
        if newer := [key for key in _SINCE_VERSION_2 if key in fields]:
            raise ValueError(
                f'{subject} has {newer[0]!r}, but the file\'s "version" is 1; make that 2, and '
                f"give every layer {' and '.join(_SINCE_VERSION_2)}"
            )
        fields |= _SINCE_VERSION_2
    require_keys(subject, fields, _FIELDS)
    fields["pv_threshold"] = _substitute(fields["pv_threshold"], _INFINITY, math.inf)
    try:
        return SpargeConfig(**fields)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"in {subject}, {error}") from None


def _object(subject: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{subject} is {json.dumps(value)[:40]}; it must be an object, {{...}}")
    return value


def require_keys(subject: str, found: Collection[str], expected: Collection[str]) -> None:
    for key in found:
        if key not in expected:
            close = difflib.get_close_matches(key.lower(), expected, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(expected)}"
            raise ValueError(f"{subject} has the unknown key {key!r}; {hint}")
    if missing := [key for key in expected if key not in found]:
        raise ValueError(f"{subject} lacks {', '.join(missing)}; every key must be present")
