"""What of the vLLM plug-in needs no vLLM. `make test-vllm` runs the rest."""

import dataclasses
import functools
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import triton
from support.plans import planning_afresh

from sparge_rocm import SpargeConfig, reference, save_configs
from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.util import relative_l1
from sparge_rocm.emulator import emulate
from sparge_rocm.integrations import vllm as plugin
from sparge_rocm.integrations.vllm import _batch
from sparge_rocm.integrations.vllm._paged import PagedLayer
from sparge_rocm.integrations.vllm._prefill import Limits, SparsePrefill, break_even_of, too_short
from sparge_rocm.integrations.vllm._settings import Settings, for_rank

GPU = BreakEven(queries=1024, keys=8192, work=8192**2)


def engine_config(option, **changes):
    parallel = SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=1)
    parts = {
        "additional_config": {"other": 1, "sparge_rocm": option},
        "parallel_config": parallel,
        "speculative_config": None,
        "cache_config": SimpleNamespace(cache_dtype="auto"),
        "model_config": SimpleNamespace(use_mla=False, get_total_num_hidden_layers=lambda: 4),
    }
    for name, fields in changes.items():
        parts[name] = SimpleNamespace(**{**getattr(parts[name], "__dict__", {}), **fields})
    return SimpleNamespace(**parts)


def path_of(layer):
    return f"model.layers.{layer}.self_attn.attn"


class TestSettings:
    def test_layers_go_by_number_and_a_rule_spares_the_named_ones(self, tmp_path):
        named = SpargeConfig(cdf=(0.9, 0.8), pv_threshold=float("inf"), dense_tokens=[(0, 64)])
        save_configs({"1": named, "layers.2": named, "3": named}, tmp_path / "configs.json")
        option = {
            "topk": 0.3,
            "config": {"fill": False},
            "configs": str(tmp_path / "configs.json"),
            "dense_layers": [path_of(3)],
        }
        settings = Settings(option)
        (tmp_path / "configs.json").unlink()
        in_a_worker = Settings(json.loads(json.dumps(settings.as_option())))
        for found in (settings, in_a_worker):
            configs = [found.config_for(path_of(layer)) for layer in range(4)]
            assert configs == [SpargeConfig(topk=0.3, fill=False), named, named, None]

    def test_min_tokens_reaches_every_layer(self):
        settings = Settings({"min_tokens": 0, "configs": {0: SpargeConfig(topk=0.5)}})
        assert [settings.config_for(path_of(layer)).min_tokens for layer in (0, 1)] == [0, 0]

    def test_a_layer_without_a_number_says_that_names_do_not_reach_it(self, notices):
        assert Settings({"dense_layers": [0]}).config_for("talker.attn") == SpargeConfig()
        assert "talker.attn has no single number" in notices.text

    @pytest.mark.parametrize(("option", "on"), [(None, 0), (False, 0), (True, 1), ({}, 1)])
    def test_the_switch(self, option, on):
        assert Settings.is_given(engine_config(option)) == on

    def test_a_misspelt_switch_is_refused(self):
        with pytest.raises(ValueError, match="'sparge-rocm'; did you mean 'sparge_rocm'"):
            Settings.is_given(SimpleNamespace(additional_config={"sparge-rocm": {}}))

    @pytest.mark.parametrize(
        ("option", "message"),
        [
            ("yes", "it is 'yes'; give true"),
            ({"top_k": 0.5}, "unknown key 'top_k'; did you mean 'topk'"),
            ({"record": True}, "unknown key 'record'"),
            ({"topk": 30}, "topk=30"),
            ({"topk": "0.3"}, "topk"),
            ({"topk": 0.3, "cdf": 0.9}, "two selection rules"),
            ({"min_tokens": -1}, "min_tokens=-1"),
            ({"backend": "aiter"}, "backend='aiter'"),
            ({"report": "true"}, "report"),
            ({"dense_layers": 3}, "dense_layers=3"),
            ({"dense_layers": [-1]}, "'-1'; layers go by number"),
            ({"dense_layers": ["blocks.0"]}, "'blocks.0'; layers go by number"),
            ({"config": "configs.json"}, "path goes in configs"),
            ({"config": {"blockm": 64}}, "config has the unknown key 'blockm'"),
            ({"config": {"quant": "int8"}}, "in config, .*quant='int8'"),
            ({"config": {"fidelity": 0.5}}, "in config, .*fidelity"),
            ({"configs": {"2": {"regroup": True}}}, r"in configs\['2'\], .*regroup=True"),
            ({"configs": {"2": {"block_m": 7}}}, r"in configs\['2'\], block_m=7"),
            ({"configs": "absent.json"}, "absent.json"),
        ],
    )
    def test_bad_settings_are_refused_by_name(self, option, message):
        with pytest.raises(
            ValueError, match=rf"In additional_config\['sparge_rocm'\]: .*{message}"
        ):
            Settings.of(engine_config(option))

    def test_each_rank_takes_its_own_heads(self):
        values = (0.1, 0.2, 0.3, 0.4)
        config = SpargeConfig(cdf=values, sim_threshold=values[::-1], pv_threshold=[9.0])
        expected = SpargeConfig(cdf=(0.3, 0.4), sim_threshold=(0.2, 0.1), pv_threshold=[9.0])
        assert for_rank(config, heads=2, rank=1, ranks=2) == expected
        with pytest.raises(ValueError, match=r"cdf has 4 values.*8 query heads"):
            for_rank(config, heads=4, rank=0, ranks=2)


class TestRegister:
    @pytest.fixture
    def load(self, monkeypatch):
        """Register in a stand-in for a version of vLLM, and give its config check and selector."""

        def load(version="0.36.0", has_selector=True):
            platform = SimpleNamespace(check_and_update_config=lambda config: None)
            modules = {
                "vllm": {"__version__": version, "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=0)},
                "vllm.platforms": {"current_platform": platform},
                "vllm.config": {"get_current_vllm_config_or_none": lambda: engine_config(None)},
                "vllm.v1.attention.selector": {
                    "_cached_get_attn_backend" if has_selector else "other": functools.cache(str)
                },
            }
            for name, members in modules.items():
                monkeypatch.setitem(sys.modules, name, ModuleType(name))
                vars(sys.modules[name]).update(members)
            plugin.register.__wrapped__()
            return platform.check_and_update_config, sys.modules["vllm.v1.attention.selector"]

        return load

    def test_the_entry_point_names_it(self):
        project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
        assert f'"vllm.general_plugins"]\nsparge_rocm = "{plugin.__name__}:register"' in project

    def test_off_it_changes_nothing(self, load):
        check, selector = load()
        check(config := engine_config(None, cache_config={"cache_dtype": "fp8_e5m2"}))
        assert config.additional_config == {"other": 1, "sparge_rocm": None}
        assert selector._cached_get_attn_backend(3) == "3"

    def test_on_it_spells_the_settings_out_for_the_workers(self, load):
        load()[0](config := engine_config({"config": SpargeConfig(topk=0.5)}))
        sent = json.loads(json.dumps(config.additional_config))
        assert sent["other"] == 1 and sent["sparge_rocm"]["config"]["topk"] == 0.5

    @pytest.mark.parametrize(("version", "has_selector"), [("0.11.2", True), ("0.50.0", False)])
    def test_a_vllm_that_does_not_fit_is_refused_only_when_on(self, load, version, has_selector):
        check, _ = load(version, has_selector)
        check(engine_config(None))
        with pytest.raises(NotImplementedError, match=rf"vLLM {version}.*0\.32 to 0\.36"):
            check(engine_config({}))

    @pytest.mark.parametrize("version", ["0.37.0rc1.dev5+rocm720", "0.1.dev1+g12ab", "dev"])
    def test_an_untried_vllm_is_named(self, load, notices, version):
        load(version)[0](engine_config({}))
        assert f"not been tried with vLLM {version}" in notices.text

    @pytest.mark.parametrize(
        ("part", "name", "value"),
        [
            ("parallel_config", "decode_context_parallel_size", 2),
            ("parallel_config", "prefill_context_parallel_size", 2),
            ("speculative_config", "enable_adaptive_verification", True),
            ("cache_config", "cache_dtype", "fp8_e5m2"),
        ],
    )
    def test_an_engine_that_does_not_fit_is_refused_by_name(self, load, part, name, value):
        with pytest.raises(NotImplementedError, match=f"{name}={value!r}"):
            load()[0](engine_config({}, **{part: {name: value}}))

    def test_a_layer_that_the_model_lacks_is_refused(self, load):
        with pytest.raises(ValueError, match=r"layers \[4\].*0 to 3"):
            load()[0](engine_config({"dense_layers": [0, 4]}))


@dataclasses.dataclass
class Batch:
    """The fields of vLLM's CommonAttentionMetadata that a split reads."""

    query_start_loc: torch.Tensor
    query_start_loc_cpu: torch.Tensor
    seq_lens: torch.Tensor
    seq_lens_cpu_upper_bound: torch.Tensor
    block_table_tensor: torch.Tensor
    slot_mapping: torch.Tensor
    num_reqs: int
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int

    @classmethod
    def of(cls, lengths, device="cpu", pages=4):
        queries, keys = torch.tensor(lengths, dtype=torch.int32).T.contiguous()
        starts = torch.cat([queries[:1] * 0, queries.cumsum(0).int()])
        table = torch.randperm(len(keys) * pages, dtype=torch.int32).view(-1, pages)
        tensors = starts.to(device), starts, keys.to(device), keys, table.to(device)
        sizes = len(keys), int(starts[-1]), int(queries.max()), int(keys.max())
        return cls(*tensors, torch.arange(sizes[1], device=device), *sizes)


class TestSplit:
    DECODE, SHORT, CHUNK, PROMPT = (1, 90000), (4000, 4000), (1024, 65536), (8192, 8192)

    @pytest.mark.parametrize(
        ("lengths", "expected"),
        [
            ([DECODE, SHORT, (1023, 2**20), (8191, 8192)], []),
            ([PROMPT], [(True, 1)]),
            ([DECODE, DECODE, CHUNK, PROMPT], [(False, 2), (True, 2)]),
            ([DECODE, CHUNK, SHORT, PROMPT], [(False, 1), (True, 1), (False, 1), (True, 1)]),
            ([CHUNK, (0, 0), PROMPT, (0, 0), (0, 0)], [(True, 1), (True, 1)]),
        ],
    )
    def test_it_finds_the_runs_without_reading_the_device(self, lengths, expected):
        runs = _batch.split(Batch.of(lengths, device="meta"), GPU)
        assert [(run.is_long, run.batch.num_reqs) for run in runs] == expected

    def test_a_run_is_a_batch_of_its_own(self):
        whole = Batch.of([self.DECODE, self.CHUNK, self.PROMPT, self.SHORT])
        _, run, tail = _batch.split(whole, GPU)
        own = run.batch
        assert (run.tokens, tail.tokens) == (slice(1, 9217), slice(9217, 13217))
        assert own.query_start_loc.tolist() == own.query_start_loc_cpu.tolist() == [0, 1024, 9216]
        assert own.seq_lens.tolist() == own.seq_lens_cpu_upper_bound.tolist() == [65536, 8192]
        assert (own.num_actual_tokens, own.max_query_len, own.max_seq_len) == (9216, 8192, 65536)
        assert torch.equal(own.block_table_tensor, whole.block_table_tensor[1:3])
        assert torch.equal(own.slot_mapping, whole.slot_mapping[run.tokens])
        assert own.query_start_loc.dtype == torch.int32

    def test_only_min_tokens_lifts_the_devices_break_even(self):
        paged = SimpleNamespace(window=None, no_queries=lambda: torch.empty(0, 2, 64))
        assert break_even_of(paged, SpargeConfig(topk=(0.3, 0.4))) == (512, 4096, 4096**2)
        lifted = break_even_of(paged, SpargeConfig(min_tokens=0))
        assert lifted.is_reached(129, 129) and not lifted.is_reached(128, 2**20)

    @pytest.mark.parametrize(
        ("tokens", "keys", "window", "cause"),
        [
            (2048, 32768, None, None),
            (2048, 32768, 8192, None),
            (2048, 32768, 4096, "a sliding window of 4096 tokens"),
            (16384, 4096, None, "max_model_len=4096, which is below the break-even"),
            (2048, 16384, None, "max_num_batched_tokens=2048, where the break-even needs 4096"),
        ],
    )
    def test_an_engine_that_cannot_reach_it_is_told_why(self, tokens, keys, window, cause):
        assert too_short(GPU, Limits(tokens, 256, keys, 16), window) == cause


HEADS, DIM, PAGES = 2, 64, 64


def prefill_of(backend, *, fp8=None, window=None, report=False):
    """For a stand-in for vLLM's `Attention`, with its cache."""
    scale = torch.tensor(1.0 if fp8 is None else 0.5)
    layer = SimpleNamespace(
        impl=SimpleNamespace(scale=0.2, logits_soft_cap=0, sinks=None),
        num_kv_heads=1,
        head_size=DIM,
        head_size_v=DIM,
        sliding_window=window,
        _k_scale=scale,
        _v_scale=scale,
    )
    sizes = BreakEven(200, 200, 0), Limits(1024, 8, PAGES * 16, 16)
    paged, config = PagedLayer(layer, fp8), SpargeConfig(topk=0.3)
    cache = torch.randn(2 * PAGES, 1, 16, 2 * DIM).to(fp8 or torch.float16)
    return SparsePrefill(paged, config, *sizes, backend=backend, report=report), cache


@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fnuz], ids=str)
def test_a_layer_reads_vllms_cache_in_place_and_reports_its_density(fp8):
    prefill, cache = prefill_of("auto", fp8=fp8, window=900, report=True)
    lengths = [(300, 1000), (700, 700)]
    batch, q = Batch.of(lengths, pages=PAGES), torch.randn(1000, HEADS, DIM).half()
    out = torch.empty_like(q)
    prefill.attend(q, cache if fp8 is None else cache.view(torch.uint8), batch, out)

    masks = {"is_causal": True, "align": "bottom_right", "window": (899, 0), "scale": 0.2}
    held, parts = (
        cache.half() * prefill.paged.layer._k_scale,
        (x.split([300, 700]) for x in (q, out)),
    )
    for (_, keys), table, own, found in zip(lengths, batch.block_table_tensor, *parts, strict=True):
        k, v = held[table].reshape(1, 1, -1, 2 * DIM)[:, :, :keys].chunk(2, -1)
        expected, _ = reference.attn(own.transpose(0, 1)[None], k, v, topk=0.3, **masks)
        assert relative_l1(found, expected[0].transpose(0, 1)) < 2e-3
    assert prefill.tokens == 1000 and 0.5 < prefill.density < 0.97


@pytest.mark.parametrize("backend", ["ck", "triton"])
def test_after_the_rehearsal_no_batch_needs_another_kernel(backend, monkeypatch):
    prefill, cache = prefill_of(backend)
    compiled, compile = set(), triton.compile

    def watched(*arguments, **options):
        kernel = compile(*arguments, **options)
        compiled.add((kernel.name, kernel.hash))
        return kernel

    monkeypatch.setattr(triton, "compile", watched)
    with planning_afresh(), emulate("gfx942") as gpu:
        prefill.rehearse(torch.zeros(1, HEADS, DIM).half(), cache, None)
        ready = compiled | {launch.kernel for launch in gpu.launches}
        for lengths in ([(256, 512)], [(201, 333), (215, 215)]):
            batch = Batch.of(lengths, pages=PAGES)
            q = torch.randn(batch.num_actual_tokens, HEADS, DIM).half()
            prefill.attend(q, cache, batch, out := torch.full_like(q, torch.nan))
            assert out.isfinite().all()
    assert (compiled | {launch.kernel for launch in gpu.launches}) - ready == set()
    assert gpu.findings == []
