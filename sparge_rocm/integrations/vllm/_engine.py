"""What an engine must be for the plug-in, checked before any worker starts."""

import re
from typing import Any

from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations.vllm._settings import Settings

_OLDEST, _NEWEST = (0, 32), (0, 36)
KNOWN_VERSIONS = "it is written for vLLM {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)

FP8_CACHES = ("fp8", "fp8_e4m3")
CACHES = ("auto", "float16", "bfloat16", *FP8_CACHES)


def unfit_version(version: str) -> str | None:
    """A build from source may call itself 0.1.dev, so that says nothing of its age."""
    if (0, 1) < _release(version) < _OLDEST:
        return f"sparge_rocm cannot serve in vLLM {version}; {KNOWN_VERSIONS}"
    return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check(config: Any, settings: Settings, version: str) -> None:
    from vllm import envs

    if not _OLDEST <= _release(version) <= _NEWEST:
        warn_once(f"the plug-in has not been tried with vLLM {version}; {KNOWN_VERSIONS}")
    parallel = config.parallel_config
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(parallel, name)) > 1:
            _refuse(f"{name}={size}", "choosing blocks needs all of a request's keys", "1")
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        _refuse("enable_adaptive_verification=True", "it hides lengths from the host", "False")
    if envs.VLLM_BATCH_INVARIANT:
        _refuse("VLLM_BATCH_INVARIANT=1", "the blocks kept depend on a prompt's chunks", "0")
    if (model := config.model_config) is None or model.use_mla:
        return
    settings.require_layers(model.get_total_num_hidden_layers())
    if (dtype := config.cache_config.cache_dtype) not in CACHES:
        _refuse(f"kv_cache_dtype={dtype!r}", "it cannot read such a cache", "'auto' or 'fp8'")


def _refuse(setting: str, reason: str, remedy: str) -> None:
    raise NotImplementedError(
        f"sparge_rocm cannot serve with {setting}, since {reason}; make that {remedy}, or take "
        '"sparge_rocm" out of additional_config'
    )
