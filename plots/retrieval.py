"""Ask SmolLM2 for facts hidden in a long prompt, dense and under `register()`; write retrieval.csv.

It fails if, at the end of a prompt, the default misses a fact that dense attention recalls.

All prompts start with the same whole blocks, whose keys and values are computed once. The rest runs
as a chunk of prefill, which gets the blocks that it would get in the whole call. That is checked.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from _models import Row, write
from tqdm import tqdm

from sparge_rocm import SpargeConfig
from sparge_rocm.cli._capture import DEFAULT_MODEL, _tokenize
from sparge_rocm.integrations.transformers import register

# Just above the CPU's `min_tokens`. In the first two, the question straddles a block's edge.
LENGTHS = (4097, 4100, 4121, 4142, 4163, 4184, 4205, 4224)
SHARED = 31 * 128  # ends before the last 128 tokens of every prompt
FACTS = {
    "Lisbon": "walnut",
    "Vienna": "dragon",
    "Boston": "silver",
    "Athens": "garden",
    "Oslo": "candle",
    "Delhi": "monkey",
    "Rome": "thunder",
    "London": "lemon",
}


class Case(NamedTuple):
    depth: int  # the fact's first token
    prompt: list[int]
    answer: int  # the first token of the password


class Layout(NamedTuple):
    """The tokens round a prompt. None of them changes what dense attention gives at its end."""

    name: str
    left_padding: int = 0
    right_padding: int = 0
    more_text: int = 0


LAYOUTS = (
    Layout("no padding"),
    Layout("left padding", left_padding=77),
    Layout("right padding", right_padding=256),
    Layout("more text", more_text=256),  # leaves the question to sampling
)


def cases(tokenizer: Any, text: list[int]) -> Iterator[Case]:
    """The facts are spread evenly over the shared part. The longest prompts come first."""

    def encode(words: str) -> list[int]:
        return list(tokenizer(words, add_special_tokens=False).input_ids)

    depths = [SHARED * (2 * number + 1) // (2 * len(FACTS)) for number in range(len(FACTS))]
    for depth, (city, word) in zip(depths, FACTS.items(), strict=True):
        text = text[:depth] + encode(f"\n\nThe password for {city} is {word}.\n\n") + text[depth:]
    for length in sorted(LENGTHS, reverse=True):
        for depth, (city, word) in zip(depths, FACTS.items(), strict=True):
            question = encode(f"\n\nThe password for {city} is")
            yield Case(depth, text[: length - len(question)] + question, encode(f" {word}")[0])


@torch.no_grad()
def answers(
    model: Any, asked: list[Case], layout: Layout, filler: list[int], whole: str, chunk: str
) -> Iterator[tuple[float, int]]:
    """Each answer's probability, and whether it is the likeliest token.

    `whole` and `chunk` are attention implementations.
    """
    cache = transformers.DynamicCache()
    _, left, right, more = layout

    def run(prompt: list[int]) -> torch.Tensor:
        tokens = torch.tensor([[0] * left + prompt + filler[:more] + [0] * right])
        mask = torch.tensor([[0] * left + [1] * (len(prompt) + more) + [0] * right])
        cached = cache.get_seq_length()
        output = model(
            tokens[:, cached:],
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, cached:],
            past_key_values=cache,
            logits_to_keep=torch.tensor([left + len(prompt) - 1 - cached]),
        )
        return torch.softmax(output.logits[0, 0], -1)

    model.set_attn_implementation(whole)
    expected = run(asked[0].prompt)
    model.set_attn_implementation(chunk)
    for case in tqdm(asked, f"{whole}, {layout.name}"):
        cache.crop(left + SHARED - cache.get_seq_length())
        probabilities = run(case.prompt)
        if case is asked[0]:
            torch.testing.assert_close(probabilities, expected, atol=1e-4, rtol=0)
        yield float(probabilities[case.answer]), int(probabilities.argmax() == case.answer)


def summarise(name: str, rows: list[Row]) -> None:
    known = [row for row in rows if row["dense_recalls"]]
    ratios = torch.tensor([float(row["p"]) / float(row["dense_p"]) for row in known])
    print(
        f"{name}: dense recalls {len(known)} of {len(rows)}, and sparse attention "
        f"{sum(int(row['recalls']) for row in known)} of those. Its probability over dense's: "
        f"median {ratios.quantile(0.5):.2f}, lowest {ratios.min():.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cdf", type=float, help="try this threshold, unpadded, and write nothing")
    cdf = parser.parse_args().cdf
    register(cdf=cdf)
    register("chunks", cdf=cdf, config=SpargeConfig(min_tokens=0))  # a short chunk would run dense
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    text = _tokenize(tokenizer, 2 * max(LENGTHS))[0].tolist()
    asked, filler = list(cases(tokenizer, text)), text[max(LENGTHS) :]
    dense = list(answers(model, asked, LAYOUTS[0], filler, "sdpa", "sdpa"))

    table: list[Row] = []
    missed: list[Row] = []
    for layout in LAYOUTS if cdf is None else LAYOUTS[:1]:
        default = answers(model, asked, layout, filler, "sparge", "chunks")
        rows: list[Row] = [
            {
                "layout": layout.name,
                "tokens": len(case.prompt),
                "depth": case.depth,
                "dense_p": dense_p,
                "dense_recalls": dense_recalls,
                "p": p,
                "recalls": recalls,
            }
            for case, (dense_p, dense_recalls), (p, recalls) in zip(
                asked, dense, default, strict=True
            )
        ]
        table += rows
        if cdf is None:
            write("retrieval", table)
        summarise(layout.name, rows)
        if not layout.more_text:
            missed += [row for row in rows if row["dense_recalls"] and not row["recalls"]]
    if missed:
        sys.exit(f"Sparse attention misses what dense recalls: {missed}")


if __name__ == "__main__":
    main()
