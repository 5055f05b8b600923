"""Where each rank's tokens lie in the sequence that one device would see.

A model that attends over text and image together splits the two separately. Laid end to end, the
ranks' tokens are then text, image, text, image, and so on. Dense attention does not mind, but
blocks and regrouping depend on the order.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from sparge_rocm._core.config import Span


class Shares(NamedTuple):
    runs: tuple[tuple[range, ...], ...]  # each rank's tokens, as places in the whole sequence

    @classmethod
    def of(
        cls,
        tokens: Sequence[int],
        text: Sequence[int],
        first: bool,
        replicated: bool = False,
        frames: int = 1,
    ) -> "Shares":
        """From how many tokens each rank holds, and how many of those are text.

        Args:
            first: The text comes before the image, on each rank and on one device.
            replicated: Every rank holds the whole text.
            frames: Each of so many frames is split over the ranks, and not the video as a whole.
        """
        image = [count - words for count, words in zip(tokens, text, strict=True)]
        whole_text = text[0] if replicated else sum(text)
        strips = _end_to_end([count // frames for count in image] * frames, whole_text * first)
        texts = _end_to_end(text[:1] if replicated else text, 0 if first else sum(image))
        texts *= len(tokens) if replicated else 1
        runs = []
        for rank, words in enumerate(texts):
            own = strips[rank :: len(tokens)]
            runs.append(tuple(filter(None, [words, *own] if first else [*own, words])))
        return cls(tuple(runs))

    @property
    def tokens(self) -> list[int]:
        """How many each rank holds."""
        return [sum(map(len, runs)) for runs in self.runs]

    @property
    def held(self) -> list[range]:
        """What the ranks hold between them, in order and without repeats."""
        return sorted(set(itertools.chain(*self.runs)), key=lambda run: run.start)

    @property
    def length(self) -> int:
        return sum(map(len, self.held))

    def among(self, ranks: slice) -> "Shares":
        return Shares(self.runs[ranks])

    def in_order(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        """From the ranks' tokens end to end to one device's order."""
        return _rearranged(x, dim, list(itertools.chain(*self.runs)), self.held)

    def by_rank(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        """Undoes `in_order`."""
        return _rearranged(x, dim, self.held, list(itertools.chain(*self.runs)))


def within(spans: Iterable[Span], tokens: int, runs: Sequence[range]) -> list[tuple[int, int]]:
    """Slices of a sequence of so many tokens, as places among some of its runs, end to end."""
    found = []
    places = _end_to_end(map(len, runs), 0)
    for span, (run, place) in itertools.product(spans, zip(runs, places, strict=True)):
        wanted, shift = range(tokens)[slice(*span)], place.start - run.start
        start, stop = max(wanted.start, run.start), min(wanted.stop, run.stop)
        if start < stop:
            found.append((start + shift, stop + shift))
    return found


def _end_to_end(lengths: Iterable[int], start: int) -> list[range]:
    edges = itertools.accumulate(lengths, initial=start)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


def _rearranged(x: torch.Tensor, dim: int, given: list[range], wanted: list[range]) -> torch.Tensor:
    if given == wanted:
        return x
    parts = dict(zip(given, x.split([len(run) for run in given], dim), strict=True))
    return torch.cat([parts[run] for run in wanted], dim)
