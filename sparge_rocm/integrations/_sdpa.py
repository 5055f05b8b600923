"""Send `scaled_dot_product_attention` to `attn`, through a torch function mode."""

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from sparge_rocm._core import causal_bias, checks
from sparge_rocm._core.torch_internals import SET_GRAD_ENABLED, backward_pass, function_modes
from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations import _recompute
from sparge_rocm.integrations._layers import Layer, Layers

_SDPA = F.scaled_dot_product_attention

# A mode is off while it runs a function, so it would miss the SDPA call inside this one. The copy
# does not hand itself to the mode, which can therefore stay on.
_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda tensors: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class Call(NamedTuple):
    """SDPA's arguments."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class Redirect(TorchFunctionMode):
    """Runs each SDPA call of this thread as the layer that `layer_for` gives."""

    def layer_for(self, call: Call) -> Layer:
        raise NotImplementedError

    def save(self) -> _recompute.Resume:
        """What makes a recomputation that starts here decide as the forward pass does."""
        return functools.partial(copy.copy, copy.copy(self))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _SDPA:
            call = Call(*args, **kwargs)
            return _run(call, self.layer_for(call))
        if func is F.multi_head_attention_forward and all(x is torch.Tensor for x in types):
            with self:
                return _multi_head_attention(*args, **kwargs)
        if func is torch.Tensor.unflatten and torch.compiler.is_compiling():
            return torch.unflatten(*args, **kwargs)  # under a mode, the method cannot be traced
        return func(*args, **kwargs)


def save_redirects() -> list[_recompute.Resume]:
    return [x.save() for x in function_modes() if isinstance(x, Redirect)]


@contextlib.contextmanager
def redirect_sdpa(model: torch.nn.Module | None = None, **settings: Any) -> Iterator[Layers]:
    """Within the block, this thread's `scaled_dot_product_attention` calls run sparse.

    Calls that `attn` cannot thin out run dense, as do single queries and cross-attention to a
    shorter sequence. A gradient checkpoint recomputes as it first ran, inside the block or after.

    Args:
        model: Name each layer by the path of the module that calls SDPA. Without a model, the
            calls in the block are numbered from 0.
        settings: The arguments of `Layers`.
    """
    layers = Layers(**settings)
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module, such as a "
            "pipeline's transformer. Settings are passed by keyword."
        )
    _recompute.preserve(save_redirects)
    _recompute.watch_functions()  # those round the block will enter it again themselves
    mode = _Named(layers, model)
    with mode.following(), mode:
        yield layers
    if not mode.reached:
        warn_once("redirect_sdpa saw no scaled_dot_product_attention call on this thread")
    elif unused := layers._unknown(mode.seen):
        warn_once(f"no attention ran in {unused}, which configs or dense_layers name")


class _Named(Redirect):
    def __init__(self, layers: Layers, model: torch.nn.Module | None) -> None:
        super().__init__()
        self.needs_names = bool(layers._named) or layers._log is not None
        self.reached = False
        self.seen: dict[str, None] = {}
        self._layers = layers
        self._unnamed = layers._layer("")
        self._modules = _by_path(model, layers) if model is not None and self.needs_names else {}
        self._follows = False
        self._thread = threading.local()
        self._thread.backward_pass = backward_pass()
        self._thread.running = [["", 0]]  # the path of each running module, and its calls so far

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, module in self._modules.items():
                stack.enter_context(module.register_forward_pre_hook(self._entering(path)))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with _recompute.setting(self, _follows=True):
                yield

    def save(self) -> _recompute.Resume:
        if self._strayed():
            return contextlib.nullcontext
        return functools.partial(self._resumed, copy.deepcopy(getattr(self._thread, "running", [])))

    @contextlib.contextmanager
    def _resumed(self, running: list[list[Any]]) -> Iterator[None]:
        mode = self
        with contextlib.ExitStack() as stack:
            if not self._follows:  # the block has ended, and its hooks are gone
                mode = copy.copy(self)
                mode._thread = threading.local()
                stack.enter_context(mode.following())
            state = {"running": copy.deepcopy(running), "backward_pass": backward_pass()}
            with _recompute.setting(mode._thread, **state), mode:
                yield

    def _strayed(self) -> bool:
        """Whether the mode was carried into a backward pass, where it knows nothing of a call."""
        return getattr(self._thread, "backward_pass", -1) != backward_pass()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            _recompute.untrace_checkpoint(func)
        elif func is _SDPA or func is SET_GRAD_ENABLED:
            if self._strayed():
                return func(*args, **(kwargs or {}))
            if _recompute.in_function():
                with self:  # a mode is off the stack while it runs
                    _recompute.watch_functions(attends=func is _SDPA)
        return super().__torch_function__(func, types, args, kwargs)

    def layer_for(self, call: Call) -> Layer:
        self.reached = True
        layer = self._unnamed
        if self.needs_names:
            path, count = innermost = self._thread.running[-1]
            innermost[1] = count + 1
            name = (f"{path}:{count}" if count else path) if path else str(count)
            self.seen[name] = None
            layer = self._layers._layer(name)
        q, k = call.query, call.key
        if q.is_nested or min(q.dim(), k.dim()) < 2:
            return layer
        if q.shape[-2] == 1:
            warn_once("single queries run dense")
            return layer.dense()
        if k.shape[-2] < q.shape[-2] and not call.is_causal:
            warn_once("cross-attention runs dense")
            return layer.dense()
        return layer

    def _entering(self, path: str) -> Callable[..., None]:
        def enter(*_: object) -> None:
            if hasattr(self._thread, "running"):
                _recompute.watch_functions(attends=False)
                self._thread.running.append([path, 0])

        return enter

    def _leave(self, *_: object) -> None:
        if len(getattr(self._thread, "running", ())) > 1:
            self._thread.running.pop()


def _by_path(model: torch.nn.Module, layers: Layers) -> dict[str, torch.nn.Module]:
    model = getattr(model, "_orig_mod", model)
    paths = {
        path.replace("._orig_mod", "").removeprefix("_orig_mod."): module
        for path, module in model.named_modules()
        if path and not isinstance(module, torch.jit.ScriptModule)
    }
    paths[type(model).__name__] = model
    modules = {key.partition(":")[0] for key in layers._named}
    if unknown := sorted(modules - paths.keys()):
        raise ValueError(
            f"configs or dense_layers name {unknown}, which are not modules of the model; use "
            "paths from model.named_modules(), or leave the model out to number the calls"
        )
    return paths


def _run(call: Call, layer: Layer) -> torch.Tensor:
    q, k, v, mask = call[:4]
    causal, align = call.is_causal, "top_left"
    is_bias = causal_bias.is_causal_bias(mask)
    if is_bias and not causal and causal_bias.fits(mask, q.shape[-2], k.shape[-2]):
        mask, causal, align = None, True, causal_bias.alignment(mask)
    if not all(x is None or _is_plain(x) for x in (q, k, v, mask)):
        warn_once("calls with nested tensors or tensor subclasses run dense")
        layer.ran_dense()
        return _SDPA(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)

    if mask is not None and all(x.dim() == 3 and len(x) == len(mask) > 1 for x in (mask, q, k, v)):
        # Padding may differ between batch items, and not between heads.
        return _run(Call(q[:, None], k[:, None], v[:, None], mask[:, None], *call[4:]), layer)[:, 0]

    shape = None if layer.config is None or _obstacle(call, mask) else _batch_shape(call, mask)
    if shape is None:
        layer.ran_dense()
        # Unlike the function, the op passes an enclosing redirect by.
        exact = torch.ops.aten.scaled_dot_product_attention.default
        sdpa = exact if mask is call.attn_mask else _SDPA
        return sdpa(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)

    batch, (heads_q, heads_k) = shape
    q, k, v = _four_d(q, batch, heads_q), _four_d(k, batch, heads_k), _four_d(v, batch, heads_k)
    if mask is not None:
        mask = _four_d(mask[(None,) * (2 - mask.dim())], batch, 1, first_row=True)
    # SDPA's output follows the query's memory order, and callers `view` it accordingly.
    tokens_first = bool(q.stride(1) < q.stride(2))
    masks: dict[str, Any] = {"attn_mask": mask, "is_causal": causal, "align": align}
    out = layer.attend(q, k, v, tokens_first=tokens_first, scale=call.scale, **masks)
    rank = max(x.dim() for x in call[:3])
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _is_plain(x: torch.Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested


def _obstacle(call: Call, mask: torch.Tensor | None) -> bool:
    """Whether no block could be skipped. If so, it is logged."""
    if call.dropout_p != 0:
        warn_once("calls with dropout_p > 0 run dense")
        return True
    if mask is None:
        return False
    if mask.dtype == torch.bool and all(
        mask.shape[dim] == 1 or mask.stride(dim) == 0 for dim in (-2, -3) if mask.dim() >= -dim
    ):
        return False
    warn_once("calls with attn_mask other than key padding run dense")
    return True


def _batch_shape(
    call: Call, mask: torch.Tensor | None
) -> tuple[tuple[int, ...], tuple[int, int]] | None:
    """The broadcast dimensions before the heads, and the heads of q and of k and v.

    None leaves the call to SDPA: it is empty or wrong, or k and v are grouped differently.
    """
    tensors = call[:3]
    if any(x.dim() < 2 or x.numel() == 0 for x in tensors):
        return None
    rank = max(3, *(x.dim() for x in tensors))
    leading = [(1,) * (rank - x.dim()) + tuple(x.shape[:-2]) for x in tensors]
    full = [max(sizes) for sizes in zip(*leading, strict=True)]
    heads_k = max(leading[1][-1], leading[2][-1])
    grouped = call.enable_gqa and full[-1] % heads_k == 0
    shared = [*full[:-1], heads_k if grouped else full[-1]]
    fits = all(map(checks.broadcasts, leading, (full, shared, shared)))
    if mask is not None:
        padded = (1,) * (rank - mask.dim()) + tuple(mask.shape)
        fits = fits and mask.dim() <= rank and checks.broadcasts(padded[:-2], full)
    if not fits:
        warn_once("calls whose k and v do not share one grouping of q's heads run dense")
        return None
    return tuple(full[:-1]), (full[-1], heads_k)


def _four_d(
    x: torch.Tensor, batch: tuple[int, ...], heads: int, first_row: bool = False
) -> torch.Tensor:
    """[B, H, S, D]: a view, unless several batch dimensions cannot be merged in place."""
    x = x[(None,) * (3 - x.dim())]
    if first_row:
        x = x[..., :1, :1, :]
    inner = (heads, *x.shape[-2:])
    return x.expand(*batch, *inner).reshape(-1, *inner)
