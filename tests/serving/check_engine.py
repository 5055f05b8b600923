"""Real engines on the CPU, which find the plug-in through its entry point."""

import contextlib
import pydoc_data.topics

import pytest
import tiny
import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from sparge_rocm import SpargeConfig, save_configs

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED, LENGTH, CHUNK = 3072, 6172, 3200  # a prompt's last chunk then passes the CPU's break-even
FACTS = {"Lisbon": ("walnut", 900), "Vienna": ("dragon", 2300)}


@contextlib.contextmanager
def engine(model, option, **arguments):
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "enable_prefix_caching": True,
        "kv_cache_memory_bytes": 2**26,
        "max_logprobs": -1,
        "logprobs_mode": "raw_logits",
        "max_num_seqs": 8,
    }
    extra = {} if option is None else {"sparge_rocm": option}
    llm = LLM(model, additional_config=extra, **{**defaults, **arguments})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, prompts, tokens=4):
    """The outputs, and their logits as [prompt, token, vocabulary]."""
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    parameters = SamplingParams(max_tokens=tokens, logprobs=-1, **greedy)
    # Paused, the engine gets all prompts before its first step, so every run has the same chunks.
    llm.sleep(level=0)
    llm.enqueue([{"prompt_token_ids": x} for x in prompts], parameters, use_tqdm=False)
    llm.wake_up(tags=["scheduling"])
    outputs = llm.wait_for_completion(use_tqdm=False)
    steps = (output.outputs[0].logprobs for output in outputs)
    logits = [[[step[x].logprob for x in sorted(step)] for step in own] for own in steps]
    return outputs, torch.tensor(logits)


@pytest.fixture
def show(capfd):
    def show(line):
        with capfd.disabled():
            print(f"\n{line}", end=" ")

    return show


def reports(llm):
    return llm.collective_rpc("sparge_rocm_report")


class TestSmolLM:
    @staticmethod
    def start(option, chunk):
        sizes = {"max_model_len": 8192, "kv_cache_memory_bytes": 2**29}
        return engine(SMOLLM, option, max_num_batched_tokens=chunk, **sizes)

    @pytest.fixture(scope="class")
    def encode(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        return lambda words: tokenizer(words, add_special_tokens=False).input_ids

    @pytest.fixture(scope="class")
    def text(self, encode):
        return encode(
            " ".join(text for _, text in sorted(pydoc_data.topics.topics.items()))[:60000]
        )

    @pytest.fixture(scope="class")
    def mixed(self, text):
        """Short and long prompts, of which two start alike."""
        start = text[10000:10512]
        return [text[50:90], start + text[:700], text[200:205], start + text[800:1300]]

    @pytest.fixture(scope="class")
    def questions(self, text, encode):
        """The facts are in the shared part, and each prompt goes on with a text of its own."""
        start = text[:SHARED]
        for city, (word, depth) in FACTS.items():
            start[depth:depth] = encode(f"\n\nThe password for {city} is {word}.\n\n")
        prompts = []
        for number, city in enumerate(FACTS, 1):
            question = encode(f"\n\nThe password for {city} is")
            body = start[:SHARED] + text[number * 3200 :]
            prompts.append(body[: LENGTH - len(question)] + question)
        return prompts

    @pytest.fixture(scope="class")
    def stock(self, mixed, questions):
        with self.start(None, CHUNK) as llm:
            return generate(llm, mixed)[1], generate(llm, questions)[1]

    def test_with_all_blocks_kept_the_logits_are_the_stock_back_ends(self, mixed, stock, show):
        with self.start({"topk": 1.0, "min_tokens": 0, "dense_layers": [3]}, 512) as llm:
            outputs, logits = generate(llm, mixed)
            (report,) = reports(llm)
        error = float((logits - stock[0]).abs().max())
        show(f"logits differ by at most {error:.1e}, of {float(logits.abs().max()):.1f}")
        show(f"{report['0']['tokens']} tokens of {sum(map(len, mixed))} ran on attn_varlen")
        assert error < 1e-3
        assert outputs[3].num_cached_tokens == 512
        assert list(report) == [str(layer) for layer in range(30) if layer != 3]
        assert all(layer["tokens"] > 1400 for layer in report.values())

    def test_by_default_it_recalls_planted_facts_as_stock_does(
        self, questions, stock, encode, show
    ):
        with self.start({"report": True}, CHUNK) as llm:
            outputs, logits = generate(llm, questions)
            (report,) = reports(llm)
        density = sum(layer["density"] for layer in report.values()) / len(report)
        show(f"{report['0']['tokens']} tokens ran sparse, and kept {density:.1%} of their blocks")
        for (word, _), ours, theirs in zip(FACTS.values(), logits, stock[1], strict=True):
            answer = encode(f" {word}")[0]
            p, stock_p = (float(x[0].softmax(0)[answer]) for x in (ours, theirs))
            show(f"p({word}) = {p:.3f}, and {stock_p:.3f} on the stock back end")
            assert ours[0].argmax() == theirs[0].argmax() == answer and p > stock_p / 2
        assert outputs[1].num_cached_tokens == SHARED
        # All of both last chunks, and so both questions.
        assert len(report) == 30 and all(x["tokens"] > 2 * 2800 for x in report.values())
        assert density < 0.95


def run_tiny(model, option, **arguments):
    numbers = torch.Generator().manual_seed(0)
    prompts = [torch.randint(1, 256, (x,), generator=numbers).tolist() for x in (30, 1500, 7, 900)]
    prompts[0] = prompts[0][:6] * 5  # something for n-grams to propose
    sizes = {"max_model_len": 2048, "max_num_batched_tokens": 1024, "skip_tokenizer_init": True}
    with engine(model, option, **sizes, **arguments) as llm:
        logits = generate(llm, prompts, 6)[1]
        return logits, None if option is None else reports(llm)


def test_two_ranks_take_their_own_heads_of_a_calibration_file(tmp_path, monkeypatch):
    model, file = tiny.save(tmp_path / "model"), tmp_path / "configs.json"
    rules = {"0": (0.1, 0.1, 1.0, 1.0), "layers.2": (1.0, 1.0, 0.2, 0.1)}
    save_configs({layer: SpargeConfig(topk=topk) for layer, topk in rules.items()}, file)
    option = {"configs": str(file), "dense_layers": [1], "min_tokens": 0, "report": True}
    two, (first, second) = run_tiny(model, option, tensor_parallel_size=2)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    one, _ = run_tiny(model, option)
    assert (two - one).abs().max() < 1e-3
    assert list(first) == list(second) == ["0", "2"]
    assert first["0"]["density"] < 0.9 and second["0"]["density"] == 1
    assert first["2"]["density"] == 1 and second["2"]["density"] < 0.9


SHARING = {
    "num_kv_shared_layers": 1,
    "layer_types": ["full_attention"] * 3,
    "activation_sparsity_pattern": [0.0] * 3,
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 16,
    "laurel_rank": 8,
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}


@pytest.mark.parametrize(
    ("kind", "settings", "arguments"),
    [
        ("Gemma2", {"sliding_window": 600, "attn_logit_softcapping": 1.0}, {}),
        ("Gemma3nText", SHARING, {}),
        ("Llama", {}, {"speculative_config": NGRAM}),
        ("Llama", {}, {"enforce_eager": False, "compilation_config": {"backend": "eager"}}),
    ],
    ids=["windows and a soft cap", "KV sharing", "speculative decoding", "compiled"],
)
def test_other_engines_match_stock(tmp_path, monkeypatch, kind, settings, arguments):
    # Once the n-gram proposer has imported numba, no other engine can start in its process.
    monkeypatch.setenv(
        "VLLM_ENABLE_V1_MULTIPROCESSING", str(int("speculative_config" in arguments))
    )
    model = tiny.save(tmp_path, kind, **settings)
    ours, (report,) = run_tiny(model, {"topk": 1.0, "min_tokens": 200}, **arguments)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    stock, _ = run_tiny(model, None)
    assert (ours - stock).abs().max() < 1e-3
    assert len(report) == 3 and all(layer["tokens"] > 2000 for layer in report.values())
