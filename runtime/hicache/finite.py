"""Finds Inf and NaN in the cells of a stored page or anchor."""

import numpy as np
from numpy.typing import NDArray

from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import ITEM_BYTES

Cells = NDArray[np.uint8]  # [cells, bytes in a cell], without padding

_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}
_INFINITY["float8_e4m3fn"] = 0x7F  # it has only NaN
# Infinity and the NaNs that arithmetic makes, in float16 and bfloat16, without the sign.
_SHORT_NOT_FINITE = 0x7C00, 0x7E00, 0x7F80, 0x7FC0, 0x7FFF
_HUGE = 0x5F800000  # 2**64 as float32
# Read as float32, about a third of int8 levels are huge, and they end at a whole number of words.
_MIN_HUGE_SHARE, _LEVEL_WORDS = 0.02, 8
# Without the sign, these bytes are fp8's least values and nearly its greatest, and one group is
# rare. In wider floats and in int8 levels, each group is at least 1/64 of the bytes that are not 0.
_FP8_ENDS = slice(0x01, 0x05), slice(0x7A, 0x7E)
_MAX_FP8_END_SHARE, _MIN_FP8_SAMPLE = 1 / 256, 2048


def all_finite(cells: Cells, shape: PoolShape) -> bool:
    """Whether every number is finite. It reads the bytes twice, and copies nothing."""
    start = 0
    for component in shape.components:
        part, start = cells[:, start : start + component.size], start + component.size
        if (infinity := _INFINITY.get(component.dtype)) is not None:
            width = ITEM_BYTES[component.dtype]
            # Positive floats are ordered like signed integers, and negative ones like unsigned.
            positive, negative = (int(part.view(f"<{kind}{width}").max()) for kind in "iu")
            if max(positive, negative - (1 << 8 * width - 1)) >= infinity:
                return False
    return True


def seems_finite(cells: Cells) -> bool:
    """Like `all_finite` without the model, as an entry does not name its number formats.

    A page or a ring may be all fp8, or all 16-bit floats. Anything else is read as float32, after
    int8 levels if it has any.
    """
    if _is_fp8_with_nan(cells):
        return False
    # The halves of float32 and pairs of int8 are this large too, but in all sorts of patterns.
    sizes = cells[:, cells.shape[1] % 2 :].view("<u2") & 0x7FFF
    large = sizes[sizes >= _INFINITY["float16"]]
    if not len(large) or np.isin(large, _SHORT_NOT_FINITE).all():
        return not len(large)
    words = cells[:, cells.shape[1] % 4 :].view("<u4") & 0x7FFFFFFF
    not_finite = words >= _INFINITY["float32"]
    huge = (words >= _HUGE) & ~not_finite
    levels = int(np.flatnonzero(huge.any(0)).max(initial=-1)) + 1
    if huge.sum() < _MIN_HUGE_SHARE * np.count_nonzero(words[:, :levels]):  # a ring may be empty
        levels = 0
    return not not_finite[:, levels + -levels % _LEVEL_WORDS :].any()


def _is_fp8_with_nan(cells: Cells) -> bool:
    """fp8's NaN is a common byte in other formats, so the other bytes must tell the format."""
    counts = np.bincount((cells & 0x7F).ravel(), minlength=0x80)
    sample = int(counts[1:].sum())
    if sample < _MIN_FP8_SAMPLE or not counts[_INFINITY["float8_e4m3fn"]]:
        return False
    # Subnormal float16 has few large bytes as well, but its high bytes are all but zero.
    in_both_halves = np.count_nonzero(cells[:, 1::2] & 0x7F) > sample / 3
    rarer_end = min(counts[end].sum() for end in _FP8_ENDS)
    return bool(in_both_halves and rarer_end < _MAX_FP8_END_SHARE * sample)
