"""The orders in which the CK back end's workgroups take the rows of a block mask [H, Nq, Nk]."""

import torch

from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._core.device import Chip
from sparge_rocm._validate import parse
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.emulator._device import Controls, emulate_with

_BLOCK = 128
_POOLED_BLOCKS = 32  # that one of fill's tiles stands for


def by_heads(heads: int, blocks_q: int, xcds: int) -> list[int]:
    """As the scheduler places rows that are not sorted."""
    whole = heads // xcds * xcds * blocks_q
    rows = torch.arange(heads * blocks_q).view(heads, blocks_q).flip(1).flatten()
    return [*rows[:whole].view(xcds, -1).T.flatten().tolist(), *rows[whole:].tolist()]


def by_length(mask: torch.Tensor, causal: bool, chip: Chip) -> list[int]:
    """What the machine code makes of it in the emulator, for a call that fills."""
    heads, blocks_q, blocks_k = mask.shape
    token = torch.zeros(64, dtype=torch.float16)
    q, k = (token.expand(1, heads, blocks * _BLOCK, -1) for blocks in (blocks_q, blocks_k))
    pattern = BlockPattern.from_mask(mask[None], (_BLOCK, _BLOCK))
    problem = parse(q, k, k, is_causal=causal, pattern=pattern, config=SpargeConfig()).problem
    problem = problem._replace(options=problem.options._replace(fill=True))

    def workgroups(kernel: str, grid: tuple[int, int, int]) -> range:
        return range(grid[0] if "blockmap" in kernel or "roworder" in kernel else 0)

    with emulate_with(Controls(chip=chip, workgroups=workgroups)):
        launches = Launches(problem, ordered=True)
        workspace = torch.empty(launches.workspace_bytes, dtype=torch.uint8)
        launches.run(problem, (q.new_empty(q.shape), torch.empty(q.shape[:3])), workspace)
    return launches.buffers(problem, workspace)["row_order"].view(torch.int32).tolist()


def walks(mask: torch.Tensor, causal: bool, group: int) -> list[list[tuple[int, int]]]:
    """For each row, the (KV head, tile) of its kept blocks and then of its pooled tiles."""
    _, blocks_q, blocks_k = mask.shape
    result = []
    for index, row in enumerate(mask.flatten(0, 1).tolist()):
        head, block = divmod(index, blocks_q)
        visible = range(block + 1 if causal else blocks_k)
        pooled = sorted({blocks_k + tile // _POOLED_BLOCKS for tile in visible if not row[tile]})
        tiles = [*(tile for tile in visible if row[tile]), *pooled]
        result.append([(head // group, tile) for tile in tiles])
    return result
