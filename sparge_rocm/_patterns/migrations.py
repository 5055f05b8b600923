"""What turns the state in release 0.1.0's pickles into today's objects."""

from typing import Any

from sparge_rocm._core.block_lut import BlockLut
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._patterns.block_pattern import BlockPattern


class OldBlockLut:
    def __new__(cls, indices: Any, counts: Any, mask_ids: Any, masks: Any) -> Any:
        is_box = masks is not None and masks.dim() == 2
        return BlockLut(indices, counts, mask_ids, *((masks, None) if is_box else (None, masks)))


class OldKeyIndex:
    def __new__(cls, indices: Any, groups: Any, box_ids: Any, boxes: Any, *numbers: Any) -> Any:
        return KeyIndex(indices, groups, None, box_ids, boxes, *numbers)


class OldBlockPattern(BlockPattern):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = BlockPattern  # type: ignore[assignment]
        del state["_lists"]
        renamed = {"_flex_blocks": state.pop("_listing"), "_element_masks": state.pop("_cells")}
        vars(self).update(state, **renamed, _luts={})
