"""The plug-in's one option: the "sparge_rocm" entry of vLLM's `additional_config`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sparge_rocm._calibration.config_file import require_keys
from sparge_rocm._core import checks
from sparge_rocm._core.config import RULES, SpargeConfig
from sparge_rocm._core.util import warn_once
from sparge_rocm._validate.varlen import check_config
from sparge_rocm.integrations._layers import Layers

KEY = "sparge_rocm"

_KEYS = ("topk", "cdf", "config", "configs", "dense_layers", "min_tokens", "backend", "report")
_FIELDS = [field.name for field in dataclasses.fields(SpargeConfig)]
_PER_HEAD = (*RULES, "sim_threshold", "pv_threshold")


class Settings:
    """The arguments of `Layers` as JSON holds them, with a config as an object of its fields."""

    def __init__(self, option: object) -> None:
        if option is True:
            option = {}
        if not isinstance(option, Mapping):
            raise TypeError(f'it is {option!r}; give true, or settings such as {{"topk": 0.3}}')
        _require_known("it", option, _KEYS)
        given = {key: value for key, value in option.items() if value is not None}
        self.report = given.pop("report", False)
        checks.flag("report", self.report)
        min_tokens = SpargeConfig(min_tokens=given.pop("min_tokens", None)).min_tokens
        if "config" in given:
            given["config"] = _config("config", given["config"])
        if isinstance(named := given.get("configs"), Mapping):
            given["configs"] = {key: _config(f"configs[{key!r}]", named[key]) for key in named}
        layers = Layers(**given)
        self.backend = layers._backend
        self._default = _served("config", layers._default, min_tokens)
        self._named = {
            _number(key): config and _served(f"configs[{key!r}]", config, min_tokens)
            for key, config in sorted(layers._named.items(), key=lambda item: item[1] is None)
        }

    @staticmethod
    def is_given(vllm_config: Any) -> bool:
        extra = getattr(vllm_config, "additional_config", None)
        if not isinstance(extra, dict):
            return False
        for key in extra:
            if key != KEY and re.fullmatch(r"sparge(.?rocm)?", str(key), re.IGNORECASE):
                raise ValueError(f"additional_config has the key {key!r}; did you mean {KEY!r}?")
        return extra.get(KEY) is not None and extra[KEY] is not False

    @classmethod
    def of(cls, vllm_config: Any) -> "Settings":
        try:
            return cls(vllm_config.additional_config[KEY])
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"In additional_config[{KEY!r}]: {error}") from None

    def as_option(self) -> dict[str, Any]:
        """The same settings in full, without a file."""
        fields = dataclasses.asdict
        return {
            "config": fields(self._default),
            "configs": {str(key): fields(config) for key, config in self._named.items() if config},
            "dense_layers": [key for key, config in self._named.items() if config is None],
            "backend": self.backend,
            "report": self.report,
        }

    def require_layers(self, count: int) -> None:
        if unknown := sorted(number for number in self._named if number >= count):
            raise ValueError(
                f"configs or dense_layers name the layers {unknown}, which the model does not "
                f"have; its layers are 0 to {count - 1}"
            )

    def config_for(self, path: str) -> SpargeConfig | None:
        """For the layer at this path in the model. None stays dense."""
        if (number := layer_number(path)) is not None:
            return self._named.get(number, self._default)
        if self._named:
            warn_once(f"{path} has no single number, so configs and dense_layers do not reach it")
        return self._default


def layer_number(path: str) -> int | None:
    numbers = [part for part in path.split(".") if part.isdecimal()]
    return int(numbers[0]) if len(numbers) == 1 else None


def for_rank(config: SpargeConfig, heads: int, rank: int, ranks: int) -> SpargeConfig:
    """Under tensor parallelism, each rank has the next `heads` query heads."""
    own: dict[str, Any] = {}
    for name in _PER_HEAD:
        values = getattr(config, name)
        if isinstance(values, tuple) and len(values) > 1:
            if len(values) != heads * ranks:
                raise ValueError(
                    f"{name} has {len(values)} values; give one, or one for each of the layer's "
                    f"{heads * ranks} query heads"
                )
            own[name] = values[rank * heads : (rank + 1) * heads]
    return dataclasses.replace(config, **own)


def _number(key: str) -> int:
    if not (
        match := re.fullmatch(r"(?:model\.)?(?:layers\.)?(\d+)(?:\.self_attn(?:\.attn)?)?", key)
    ):
        raise ValueError(
            f"configs or dense_layers name {key!r}; layers go by number, as in 14, '14' or "
            "'layers.14'"
        )
    return int(match[1])


def _require_known(subject: str, given: Mapping[Any, Any], known: Sequence[str]) -> None:
    require_keys(subject, [*map(str, given), *known], known)


def _config(subject: str, fields: object) -> SpargeConfig:
    if isinstance(fields, SpargeConfig):
        return fields
    if not isinstance(fields, Mapping):
        raise TypeError(
            f'{subject} is {fields!r}; it must hold SpargeConfig\'s fields, as in {{"cdf": 0.98}}. '
            "A calibration file's path goes in configs."
        )
    _require_known(subject, fields, _FIELDS)
    try:
        return SpargeConfig(**fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {subject}, {error}") from None


def _served(subject: str, config: SpargeConfig, min_tokens: int | None) -> SpargeConfig:
    try:
        check_config(config, has_its_rule=True)
    except NotImplementedError as error:
        raise ValueError(f"in {subject}, {error}") from None
    return config if min_tokens is None else dataclasses.replace(config, min_tokens=min_tokens)
