"""A KeyIndex that no public function would build."""

import random

import torch

from sparge_rocm._core.key_index import KeyIndex


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_index(seed, seq_q, seq_k, queries, run, masks, longest):
    """Ragged lists whose `masks` are None, "bits" or "boxes", and their [Sq, Sk] counts."""
    rng = random.Random(seed)
    counts = torch.zeros(seq_q, seq_k + run, dtype=torch.int64)
    indices, table, words, boxes = [0], [], [0], [[0] * 6]
    first, covered = 0, seq_q - rng.choice((0, 3))
    while first < covered:
        stop = min(first + rng.choice((queries, queries, rng.randint(0, queries))), covered)
        rows, begin = torch.arange(first, stop)[:, None], len(indices)
        full, cut = (rng.choice((0, *rng.choices(range(longest), k=4))) for _ in range(2))
        full, cut = full * (masks != "bits"), cut * (masks is not None)
        for entry in range(full + cut):
            start = rng.randint(0, seq_k - (1 if entry >= full and masks == "boxes" else run))
            keys, seen, word = start + torch.arange(run), True, -12345
            if entry >= full and masks == "bits":
                word = rng.getrandbits(32) - 2**31
                seen = word >> (rows - first) & 1
            elif entry >= full:
                a, b = sorted(rng.randint(first - 5, stop + 5) for _ in range(2))
                c, d = start + rng.randint(-run, run // 2), start + rng.randint(1, 2 * run)
                low, high = sorted(start - rng.randint(first - 50, stop + 50) for _ in range(2))
                seen = (rows >= a) & (rows < b) & (keys >= c) & (keys < d)
                seen, word = seen & (keys - rows >= low) & (keys - rows <= high), len(boxes)
                boxes.append([a, b, c, d, low, high])
            counts[first:stop, start : start + run] += seen
            indices.append(start)
            words.append(word)
        table.append([first, stop, begin, begin + full, len(indices)])
        first = stop
    rng.shuffle(table)
    tables = {None: (None,) * 3, "bits": (ints(words), None, None)}.get(
        masks, (None, ints(words), ints(boxes))
    )
    return KeyIndex(ints(indices), ints(table), *tables, queries, run, covered), counts[:, :seq_k]
