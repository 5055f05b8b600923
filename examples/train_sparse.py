"""Train a small language model with a block-sparse pattern, beside its dense-masked twin.

    python examples/train_sparse.py

The model learns to predict the bytes of Python's own documentation. Each token attends to the
first block and to a window of the tokens before it. Both twins start from the same weights and see
the same batches, so their losses differ by rounding alone.

Without an AMD GPU, `--emulate --steps 2` runs its kernels in the emulator.
"""

import argparse
import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import sparge_rocm
from sparge_rocm.emulator import emulate

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

WIDTH, HEADS, LAYERS, BATCH, WINDOW = 128, 2, 2, 2, 96


def visible(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return (k <= q) & ((q - k < WINDOW) | (k < 64))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, attention: Attention) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(tokens, WIDTH))
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: torch.Tensor, attention: Attention) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        x = self.embedding(text[:, :-1]) + self.positions
        for layer in self.layers:
            x = layer(x, attention)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


def train(model: Model, attention: Attention, batches: torch.Tensor, bf16: bool) -> list[float]:
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for text in batches:
        with torch.autocast(text.device.type, torch.bfloat16, enabled=bf16):
            loss = model(text, attention)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--emulate", action="store_true", help="on an emulated MI300X")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and not args.emulate else "cpu"
    torch.manual_seed(0)
    corpus = torch.tensor(list("".join(topics.values()).encode()))
    starts = torch.randint(len(corpus) - args.tokens, (args.steps, BATCH, 1))
    batches = corpus[starts + torch.arange(args.tokens + 1)].to(device)

    shape = (None, None, args.tokens, args.tokens, device)
    pattern = sparge_rocm.BlockPattern.from_flex(create_block_mask(visible, *shape))
    sparse = functools.partial(sparge_rocm.attn, pattern=pattern)
    dense = functools.partial(
        nn.functional.scaled_dot_product_attention, attn_mask=create_mask(visible, *shape)
    )
    model = Model(args.tokens).to(device)
    bf16 = device == "cuda" or args.emulate
    with emulate("gfx942") if args.emulate else contextlib.nullcontext() as gpu:
        losses = [train(copy.deepcopy(model), each, batches, bf16) for each in (sparse, dense)]

    print(f"The pattern keeps {pattern.density:.0%} of the blocks.\nstep  sparse   dense")
    for step in sorted({*range(0, args.steps, 10), args.steps - 1}):
        print(f"{step:4} {losses[0][step]:7.4f} {losses[1][step]:7.4f}")
    if gpu is not None:
        print(f"The emulator found {len(gpu.findings)} faults in these launches:")
        for kernel, count in Counter(launch.kernel for launch in gpu.launches).items():
            print(f"{count:4} {kernel}")


if __name__ == "__main__":
    main()
