"""Score the blocks of QSA's indexer, and find each query's best."""

import torch


def rank_blocks(
    q: torch.Tensor, keys: torch.Tensor, firsts: torch.Tensor, stops: torch.Tensor, kept: int
) -> torch.Tensor:
    """The ranks of each query's `kept` best blocks from `firsts` to `stops`, and -1 for the rest.

    A rank holds the score's bits above 2^31 - 1 - block, so an earlier block wins a tie.
    """
    pooled = keys.float().T
    scores = (q[:, 0].float() @ pooled).relu_()
    for head in range(1, q.shape[1]):
        scores += (q[:, head].float() @ pooled).relu_()
    block = torch.arange(len(keys), device=q.device)
    ranks = (scores.view(torch.int32) & 0x7FFFFFFF).long().bitwise_left_shift_(32)
    ranks += 0x7FFFFFFF - block
    ranks.masked_fill_((block < firsts[:, None]) | (block >= stops[:, None]), -1)
    return ranks.topk(kept, sorted=False).values
