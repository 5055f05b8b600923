"""What turns the state in release 0.1.0's pickles into today's objects."""

from typing import Any

import torch

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._patterns.coverage import Coverage
from sparge_rocm._patterns.element_masks import ElementMasks
from sparge_rocm._patterns.range_plan import RangePlan, Tables


class OldBlockLut:
    def __new__(cls, indices: Any, counts: Any, mask_ids: Any, masks: Any) -> Any:
        is_box = masks is not None and masks.dim() == 2
        return BlockLut(indices, counts, mask_ids, *((masks, None) if is_box else (None, masks)))


class OldKeyIndex:
    def __new__(cls, indices: Any, groups: Any, box_ids: Any, boxes: Any, *numbers: Any) -> Any:
        return KeyIndex(indices, groups, None, box_ids, boxes, *numbers)


class OldElementMasks:
    def __new__(cls, *tables: Any) -> Any:
        return tables  # the rest needs the lengths, which the pattern has


class OldBlockPattern(BlockPattern):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = BlockPattern  # type: ignore[assignment]
        del state["_lists"]
        masks = {
            shape: x and ElementMasks.of(x[0], x[1], x[2], state["_seq_lengths"])
            for shape, x in state.pop("_cells").items()
        }
        renamed = {"_flex_blocks": state.pop("_listing"), "_element_masks": masks}
        BlockPattern.__setstate__(self, dict(state, **renamed, _luts={}, _window=None))


class OldRangePlan(RangePlan):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = RangePlan  # type: ignore[assignment]
        vars(self).update(state)
        for device, (q_to_kv, kv_to_q, index, _) in self._tables.items():
            if q_to_kv is not None and kv_to_q is not None:
                luts = _ragged(q_to_kv), _ragged(kv_to_q)
                self._tables[device] = Tables(*luts, index, Coverage.of(*luts, self._block))


def _ragged(lut: BlockLut) -> BlockLut:
    """The same lists, which keep their padding."""
    assert lut.mask_ids is not None
    _, _, owners, width = lut.indices.shape
    starts = width * torch.arange(owners, dtype=torch.int32, device=lut.indices.device)
    return lut._replace(
        indices=lut.indices.flatten(), mask_ids=lut.mask_ids.flatten(), starts=starts[None, None]
    )
