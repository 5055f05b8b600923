"""SpargeAttn's checkpoints: one flat dictionary, keyed `<module>.<field>`."""

import os
import pickle
from collections.abc import Mapping
from typing import TypeVar

import torch

from sparge_rocm._calibration.config_file import FilePath
from sparge_rocm._core import checks
from sparge_rocm._core.util import warn_once
from sparge_rocm.compat._tuner import SparseAttentionMeansim, read_fields

Model = TypeVar("Model", bound=torch.nn.Module)


def extract_sparse_attention_state_dict(
    model: torch.nn.Module, verbose: bool = False
) -> dict[str, torch.Tensor]:
    """The thresholds of every tuned `SparseAttentionMeansim` in the model, for `torch.save`."""
    state = {}
    for prefix, layer in _layers(model).items():
        state.update(layer.state_dict(prefix=prefix))
    if verbose:
        print("\n".join(state))
    return state


def load_sparse_attention_state_dict(
    model: Model,
    saved_state_dict: Mapping[str, torch.Tensor] | FilePath,
    multigpu: bool = False,
    verbose: bool = False,
) -> Model:
    """Give the model's `SparseAttentionMeansim` modules their thresholds, and return the model.

    Args:
        saved_state_dict: The dictionary, or the path of a file, read with `weights_only=True`.
        multigpu: Either value serves a model on any devices, since thresholds stay on the CPU.
        verbose: Print the keys that were loaded.
    """
    checks.flag("multigpu", multigpu)
    saved, layers = _dictionary(saved_state_dict), _layers(model)
    states = {prefix: state for prefix in layers if (state := read_fields(saved, prefix))}
    if not states:
        wanted = f"{next(iter(layers))}cdfthreshd" if layers else "no SparseAttentionMeansim"
        raise ValueError(
            f"saved_state_dict has keys such as {next(iter(saved), None)!r} but the model has "
            f"{wanted}; its modules must be named as they were when it was tuned"
        )
    for prefix, state in states.items():
        layers[prefix].load_state_dict(state)
    loaded = [prefix + name for prefix, state in states.items() for name in state]
    if skipped := [prefix.rstrip(".") for prefix in layers if prefix not in states]:
        warn_once(f"saved_state_dict has no thresholds for {', '.join(skipped)}")
    if unused := sorted(set(saved) - set(loaded), key=str):
        warn_once(f"the model has no module for {len(unused)} saved keys, such as {unused[0]}")
    if verbose:
        print("\n".join(loaded))
    return model


def _layers(model: torch.nn.Module) -> dict[str, SparseAttentionMeansim]:
    """By the prefix of their keys."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return {
        f"{name}." if name else "": module
        for name, module in model.named_modules()
        if isinstance(module, SparseAttentionMeansim)
    }


def _dictionary(saved: Mapping[str, torch.Tensor] | FilePath) -> Mapping[str, torch.Tensor]:
    if isinstance(saved, str | os.PathLike):
        try:
            saved = torch.load(saved, map_location="cpu", weights_only=True)
        except (EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
            raise ValueError(
                f"saved_state_dict={str(saved)!r} is damaged or holds more than tensors, so "
                "weights_only=True cannot read it; save extract_sparse_attention_state_dict(model)"
            ) from error
    if not isinstance(saved, Mapping):
        raise TypeError(
            f"saved_state_dict is a {type(saved).__name__}; pass a dict of tensors, or its file"
        )
    return saved
