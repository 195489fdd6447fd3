"""Template: the whole kernel `run_formula` is generated, because its parameters vary."""

import triton.language as tl
from triton.language import tensor

from mmloss_ext.kernels.gpu.runtime import device_function, kernel  # noqa: F401
from mmloss_ext.kernels.gpu.vectors import get_bounds_mask, get_pointers  # noqa: F401


@device_function
def load_boxes(base: tensor, offset: tensor, mask: tensor, ALIGNMENT: tl.constexpr) -> tensor:
    """One vector load for each box. Returns the bits of the coordinates as float32."""
    pointers = base + (offset[:, None] + tl.arange(0, 4)[None, :])
    boxes = tl.load(tl.multiple_of(pointers, [1, ALIGNMENT]), mask=mask[:, None], other=0)
    return boxes.to(tl.float32).to(tl.int32, bitcast=True)


@device_function
def get_coordinate(boxes: tensor, INDEX: tl.constexpr) -> tensor:
    """Triton cannot index a block. The compiler reduces this integer sum to a register move."""
    selected = tl.where(tl.arange(0, 4)[None, :] == INDEX, boxes, 0)
    return tl.sum(selected, 1).to(tl.float32, bitcast=True)
