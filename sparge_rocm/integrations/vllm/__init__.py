"""Sparse prefill in vLLM, which finds this module through its `vllm.general_plugins` entry point.

vllm serve MODEL --additional-config '{"sparge_rocm": {"topk": 0.3, "dense_layers": [0]}}'
"""

import functools
import importlib
from typing import Any

from sparge_rocm.integrations.vllm import _engine
from sparge_rocm.integrations.vllm._settings import KEY, Settings

__all__ = ["register"]


class _Checked(dict[str, Any]):
    """vLLM copies a config for draft models and parts of a model, whose layers are not meant."""


@functools.cache
def register() -> None:
    """vLLM calls this in each of its processes. An engine without the option runs as before.

    A plug-in is loaded before there is a config, so it can only wait where one will pass.
    """
    from vllm import __version__
    from vllm.platforms import current_platform

    platform_check = current_platform.check_and_update_config
    unfit = _engine.unfit_version(__version__) or _join_selector(__version__)

    def check(config: Any) -> None:
        platform_check(config)
        if not Settings.is_given(config) or isinstance(config.additional_config[KEY], _Checked):
            return
        if unfit is not None:
            raise NotImplementedError(unfit)
        settings = Settings.of(config)
        _engine.check(config, settings, __version__)
        # With the file read, a worker needs neither it nor this working directory.
        config.additional_config = {**config.additional_config, KEY: _Checked(settings.as_option())}

    current_platform.check_and_update_config = check


def _join_selector(version: str) -> str | None:
    """Or say why not. This is outside the selector's cache, which engines of a process share."""
    try:
        selector: Any = importlib.import_module("vllm.v1.attention.selector")
        current_config = importlib.import_module("vllm.config").get_current_vllm_config_or_none
        stock_choice = selector._cached_get_attn_backend
    except (AttributeError, ImportError) as error:
        return f"sparge_rocm cannot join vLLM {version} ({error}); {_engine.KNOWN_VERSIONS}"

    @functools.wraps(stock_choice, assigned=("__name__", "__doc__", "cache_clear", "cache_info"))
    def choose(*arguments: Any, **options: Any) -> Any:
        if not Settings.is_given(current_config()):
            return stock_choice(*arguments, **options)
        from sparge_rocm.integrations.vllm import _selection

        return _selection.choose(stock_choice, *arguments, **options)

    selector._cached_get_attn_backend = choose
    return None
