import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import relative_l1

from sparge_rocm import SpargeConfig, TokenOrder, attn

SMALL_GRIDS = [
    *itertools.product(range(1, 8), repeat=3),
    *itertools.product((2, 9, 14, 31), repeat=2),
]


def positions(indices, grid):
    return torch.stack(torch.unravel_index(indices, grid), -1)


def block_extents(indices, grid, block=128):
    """The sides of each whole block's bounding box."""
    blocks = positions(indices[: len(indices) // block * block], grid).unflatten(0, (-1, block))
    return blocks.amax(1) - blocks.amin(1) + 1


def test_the_curve_visits_every_cell_once_by_steps_to_a_neighbour():
    for grid in [*SMALL_GRIDS, (21, 45, 80), (2, 45, 81), (12, 9, 10), (3, 1001)]:
        indices = TokenOrder(grid).indices
        assert indices.sort().values.equal(torch.arange(math.prod(grid))), grid
        assert (positions(indices, grid).diff(dim=0).abs().sum(1) == 1).all(), grid


@pytest.mark.parametrize(("grid", "side"), [((32, 32), 4), ((32, 32), 16), ((16, 16, 16), 4)])
def test_on_a_power_of_two_the_curve_fills_one_cube_after_another(grid, side):
    assert (block_extents(TokenOrder(grid).indices, grid, side ** len(grid)) == side).all()


@pytest.mark.parametrize("grid", [(21, 45, 80), (13, 30, 45), (2, 45, 81), (80, 80), (10, 201)])
def test_the_curves_blocks_are_compact_on_any_grid(grid):
    extents = block_extents(TokenOrder(grid).indices, grid)
    assert extents.prod(1).float().mean() < 2 * 128
    assert extents.max() <= 24


def test_tiles_go_row_by_row_with_the_cut_ones_last():
    order = TokenOrder((4, 5), "tiles", tile=(2, 2))
    whole = [0, 1, 5, 6, 2, 3, 7, 8, 10, 11, 15, 16, 12, 13, 17, 18]
    assert order.indices.tolist() == [*whole, 4, 9, 14, 19]


@pytest.mark.parametrize("text", [0, 226])
def test_whole_tiles_coincide_with_blocks_after_any_text(text):
    grid, first_block = (5, 30, 45), -(-text // 128) * 128
    cells = TokenOrder(grid, "tiles", text_before=text).indices[first_block:] - text
    assert block_extents(cells, grid)[: 2 * 3 * 5].tolist() == [[2, 8, 8]] * 30


@pytest.mark.parametrize("method", ["hilbert", "tiles"])
@pytest.mark.parametrize("grid", [(1, 1), (19, 21), (3, 9, 17)])
def test_text_stays_in_place_and_undo_restores_any_layout(method, grid):
    order = TokenOrder(grid, method, text_before=5, text_after=3)
    assert len(order) == math.prod(grid) + 8
    x = torch.randn(2, 3, len(order), 4)
    moved = order.apply(x)
    assert moved.equal(x[:, :, order.indices])
    assert moved[:, :, :5].equal(x[:, :, :5]) and moved[:, :, -3:].equal(x[:, :, -3:])
    assert order.undo(moved).equal(x)
    assert order.apply(x.transpose(1, 2), layout="bshd").equal(moved.transpose(1, 2))
    assert order.undo(moved.transpose(1, 2), layout="bshd").equal(x.transpose(1, 2))
    assert order.undo(moved[..., 0], dim=-1).equal(x[..., 0])


@pytest.mark.parametrize("method", ["hilbert", "tiles"])
def test_local_attention_loses_less_in_the_new_order(method):
    grid, generator = (8, 256), torch.Generator().manual_seed(0)
    y, x = positions(torch.arange(2048), grid).double().T
    # A score is minus the squared distance, up to a constant in each row.
    q = torch.stack([y, x, torch.ones_like(x)], -1)[None, None] / 8
    k = torch.stack([2 * y, 2 * x, -y * y - x * x], -1)[None, None]
    v = torch.randn(q.shape, generator=generator, dtype=q.dtype)
    dense, order = F.scaled_dot_product_attention(q, k, v), TokenOrder(grid, method)
    config = SpargeConfig(topk=0.2, predictor="mean", fill=False, attention_sink=False)
    reordered = order.undo(attn(*map(order.apply, (q, k, v)), config=config))
    assert relative_l1(reordered, dense) < 0.5 * relative_l1(attn(q, k, v, config=config), dense)


def test_an_order_made_in_inference_mode_compiles_and_passes_gradients():
    with torch.inference_mode():
        order = TokenOrder((3, 4))
    x, weights = torch.randn(1, 1, 12, 2, requires_grad=True), torch.randn(1, 1, 12, 2)
    compiled = torch.compile(order.apply, fullgraph=True, backend="eager")
    (compiled(x) * weights).sum().backward()
    assert x.grad.equal(order.undo(weights))


def test_moving_an_order_or_editing_its_indices_leaves_it_unchanged():
    order, x = TokenOrder((3, 4)), torch.randn(1, 1, 12, 2)
    expected = order.apply(x)
    order.indices.zero_()
    assert order.to("meta").undo(x.to("meta")).is_meta
    assert order.apply(x).equal(expected)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: TokenOrder(12), "grid=12 must be"),
        (lambda: TokenOrder((3, 0)), "at least 1"),
        (lambda: TokenOrder((3, 4.0)), "integer"),
        (lambda: TokenOrder((3, 4), "zigzag"), "method='zigzag'"),
        (lambda: TokenOrder((3, 4), tile=(2, 2)), "add method='tiles'"),
        (lambda: TokenOrder((3, 4), "tiles", tile=(2, 2, 2)), "2 sides"),
        (lambda: TokenOrder((3, 4), text_after=-1), "text_after=-1"),
        (lambda: TokenOrder((3, 4)).apply(torch.ones(1, 12, 2, 8)), "2 tokens.*orders 12"),
        (lambda: TokenOrder((3, 4)).apply(torch.ones(1, 1, 13, 8)), "13 tokens"),
        (lambda: TokenOrder((3, 4)).apply(torch.ones(1, 12, 12)), "dim="),
        (lambda: TokenOrder((3, 4)).apply(torch.ones(12), dim=1), "dim=1 is not"),
        (lambda: TokenOrder((3, 4)).apply(torch.ones(12), layout="bshd", dim=0), "only one"),
        (lambda: TokenOrder((3, 4)).undo(torch.ones(12, device="meta"), dim=0), r"order\.to"),
    ],
)
def test_bad_arguments_are_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()
