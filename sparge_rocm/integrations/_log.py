"""What is kept of the calls that pass through an integration: densities, and Q, K and V."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from tqdm import tqdm

from sparge_rocm._api.attn import backend_for
from sparge_rocm._calibration.budget import Budget
from sparge_rocm._calibration.config_file import FilePath
from sparge_rocm._calibration.search import calibrate
from sparge_rocm._core import checks
from sparge_rocm._core.config import RULES, SpargeConfig
from sparge_rocm._core.torch_internals import backward_pass
from sparge_rocm._patterns.block_pattern import BlockPattern

Tensors = tuple[torch.Tensor, ...]
"""(q, k, v)"""

Masks = Mapping[str, Any]
"""`attn`'s arguments that say which keys a query sees, and its scale."""


class Observed(Protocol):
    """What the log reads of a layer."""

    @property
    def name(self) -> str: ...
    @property
    def config(self) -> SpargeConfig | None: ...
    @property
    def backend(self) -> str: ...
    def full_config(self) -> SpargeConfig | None: ...
    def pattern(self, *operands: torch.Tensor, **options: Any) -> BlockPattern: ...


class Sample(NamedTuple):
    tensors: Tensors  # on the CPU
    device: torch.device
    layer: Observed
    masks: Masks

    def self_contained(self) -> Iterator[dict[str, Any]]:
        """As the command line's files, which have no mask: one for each item, less its padding."""
        (q, k, v), masks = self.tensors, self.masks
        causal, padding = masks["is_causal"], masks["attn_mask"]
        shifted = masks.get("align") == "bottom_right" or padding is not None
        if masks.get("window") or (causal and shifted and q.shape[2] != k.shape[2]):
            raise NotImplementedError(
                "a sample file cannot describe a window, or a causal call that continues a cache; "
                "use calibrate(max_l1=...) in place of save_samples"
            )
        rest = {"causal": causal, "scale": masks["scale"]}
        if padding is None:
            yield {"q": q, "k": k, "v": v, **rest}
            return
        for item, real in enumerate(padding[:, 0, 0].expand(len(k), k.shape[2]).cpu()):
            if real.any():
                queries = q[item, None][:, :, real] if causal else q[item, None].clone()
                keys, values = (x[item, None][:, :, real] for x in (k, v))
                yield {"q": queries, "k": keys, "v": values, **rest}


class Log:
    def __init__(self, report: bool, record: bool | Collection[int]) -> None:
        numbers = isinstance(record, Collection) and all(map(checks.is_integer, record))
        if not numbers and not isinstance(record, bool):
            raise TypeError(
                f"record={record!r} must be True, False or the numbers of the calls to keep, "
                "such as [0] or range(0, 100, 20)"
            )
        self.reports, self.records = report, record is not False
        self.samples: dict[str, list[Sample]] = {}
        self._record = record
        self._backward_pass = backward_pass()
        self._calls: Counter[str] = Counter()
        self._densities: dict[str, list[float]] = {}
        self._leave_graphs()

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("count", "observe")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._leave_graphs()

    def _leave_graphs(self) -> None:
        """A compiled model has to leave its graph for these, which read values on the host."""
        self.count = torch.compiler.disable(self._count)
        self.observe = torch.compiler.disable(self._observe)

    def densities(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self._densities.items()}

    def calibrate(self, budget: Budget) -> dict[str, SpargeConfig]:
        configs = {}
        for name, samples in tqdm(self.samples.items(), "Calibrating", leave=False, unit="layer"):
            try:
                configs[name] = _calibrate_layer(samples, budget)
            except ValueError as error:
                raise ValueError(f"layer {name}: {error}") from error
        return configs

    def save(self, folder: FilePath) -> None:
        root = Path(folder)
        if root.exists() and any(root.iterdir()):
            raise ValueError(f"folder={str(root)!r} is not empty; old samples would join the new")
        for name, samples in self.samples.items():
            files = [file for sample in samples for file in sample.self_contained()]
            (root / name).mkdir(parents=True)
            for number, file in enumerate(files):
                torch.save(file, root / name / f"{number}.pt")

    def _is_repeat(self) -> bool:
        """Whether a gradient checkpoint is recomputing a call that has been noted."""
        return backward_pass() not in (-1, self._backward_pass)

    def _count(self, name: str, density: float) -> None:
        if self._is_repeat():
            return
        self._calls[name] += 1
        if self.reports:
            self._densities.setdefault(name, []).append(density)

    @torch.no_grad()
    def _observe(
        self, layer: Observed, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, masks: Masks
    ) -> SpargeConfig | None:
        """Note a call, and give the config to run it with. Its mask is at most key padding."""
        name, config = layer.name, layer.full_config()
        if config is not None and self._record is not False:
            wanted = self._record is True or self._calls[name] in self._record
            if wanted and not self._is_repeat():
                copies = (x.to("cpu", copy=True).contiguous() for x in checks.autocast(q, k, v))
                if masks["attn_mask"] is not None:
                    masks = {**masks, "attn_mask": masks["attn_mask"].clone()}
                sample = Sample(tuple(copies), q.device, layer, masks)
                self.samples.setdefault(name, []).append(sample)
            config = None
        options = {"config": config, "backend": layer.backend, **masks}
        sparse = config is not None and backend_for(q, k, v, **options) != "sdpa"
        self._count(name, layer.pattern(q, k, v, **options).density if sparse else 1.0)
        return config


def _calibrate_layer(samples: list[Sample], budget: Budget) -> SpargeConfig:
    """`calibrate` takes one set of masks. Where they differ, each head gets its highest result."""
    groups: dict[object, list[Sample]] = {}
    for sample in samples:
        # Tensors hash by identity, so samples with padding stand alone.
        groups.setdefault((sample.layer, *sample.masks.items()), []).append(sample)
    found = [
        calibrate(
            (tuple(x.to(sample.device) for x in sample.tensors) for sample in group),
            **budget._asdict(),
            config=group[0].layer.full_config(),
            backend=group[0].layer.backend,
            **group[0].masks,
        )
        for group in groups.values()
    ]
    highest: dict[str, Any] = {
        field: tuple(map(max, zip(*(getattr(config, field) for config in found), strict=True)))
        for field in (*RULES, "pv_threshold")
        if isinstance(getattr(found[0], field), tuple)
    }
    given = samples[0].layer.config  # without the text, whose length each call knows
    assert given is not None
    return replace(given, **highest)
