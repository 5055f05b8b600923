"""The real xDiT on CPU ranks. It has no CPU mode, so its checks for a GPU are answered here."""

import functools
import logging
import types
from unittest import mock

import torch
import torch.distributed as dist


@functools.cache
def load():
    """Import it, as on the one device without CUDA that it accepts, which uses gloo."""
    with mock.patch.object(torch.backends.mps, "is_available", lambda: True):
        import xfuser
    from xfuser.core.distributed import attention_backend, group_coordinator, parallel_state
    from xfuser.model_executor.layers import attention_processor, usp
    from yunchang.globals import PROCESS_GROUP

    xfuser.envs.get_torch_distributed_backend = lambda: "gloo"
    xfuser.envs.PACKAGES_CHECKER.packages_info["has_long_ctx_attn"] = True
    for module in (xfuser.config.config, parallel_state, group_coordinator, attention_processor):
        module.HAS_LONG_CTX_ATTN = True
    usp.PROCESS_GROUP = PROCESS_GROUP
    logging.disable(logging.INFO)
    torch.set_grad_enabled(False)
    # Its SDPA back ends that give an lse, as a ring needs, are for GPUs.
    attention_backend.register_attention_function(attention_backend.AttentionBackendType.FLASH)(
        mock.Mock(side_effect=_flash)
    )


def _flash(query, key, value, dropout_p, is_causal, attention_kwargs=None):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)


def start(**degrees):
    """Lay the ranks out as xDiT's command line would. Gives the chosen dense back end, a mock."""
    load()
    dense = _lay_out(**degrees)
    dense.reset_mock()
    return dense


@functools.lru_cache(1)
def _lay_out(**degrees):
    from xfuser import xFuserArgs
    from xfuser.core import distributed
    from xfuser.core.distributed import attention_backend, parallel_state

    parallel_state.destroy_model_parallel()
    distributed.init_distributed_environment(local_rank=dist.get_rank(), backend="gloo")
    config, _ = xFuserArgs(model="", attention_backend="flash", **degrees).create_config()
    transformer = types.SimpleNamespace(config=types.SimpleNamespace(num_attention_heads=4))
    distributed.initialize_runtime_state(types.SimpleNamespace(transformer=transformer), config)
    state = distributed.get_runtime_state()
    state.max_condition_sequence_length = 0  # only PipeFusion uses it
    return attention_backend.ATTENTION_FUNCTION_REGISTRY[state.attention_backend]


def one_device():
    """Within the block, this rank has the whole sequence to itself."""
    from xfuser.core.distributed import get_sp_group

    sizes = dict.fromkeys(("world_size", "ulysses_world_size", "ring_world_size"), 1)
    ranks = dict.fromkeys(("rank_in_group", "ulysses_rank", "ring_rank"), 0)
    return mock.patch.multiple(get_sp_group(), **sizes, **ranks)
