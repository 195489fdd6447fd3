"""One axis of the Euclidean distance transform in Triton."""

import torch
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .counting import get_block_indices
from .runtime import count_blocks, kernel, launch_kernel, require_int32

BLOCK = 256


@kernel
def _compute_axis_distances(
    source: tensor, target: tensor, size: tensor, length: tensor, width: tensor, spacing: tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Searches outwards until no distance of the block can decrease."""
    index, mask = get_block_indices(tl.program_id(0), size, BLOCK)
    position = (index // width % length).to(tl.int32)
    minimum = tl.load(source + index, mask=mask, other=0.0)
    radius = length * 0
    while (radius < length) & (radius * spacing * (radius * spacing) < tl.max(minimum, 0)):
        for k in tl.static_range(8):
            gap = radius + (k + 1)
            has_before, has_after = mask & (position >= gap), mask & (position + gap < length)
            neighbor = tl.minimum(
                tl.load(source + index - gap * width, mask=has_before, other=float('inf')),
                tl.load(source + index + gap * width, mask=has_after, other=float('inf')),
            )
            minimum = tl.minimum(minimum, neighbor + gap * spacing * (gap * spacing))
        radius += 8
    tl.store(target + index, minimum, mask=mask)


def compute_axis_distances(squares: Tensor, spacing: float, are_seeds: bool) -> Tensor:
    _, length, width = squares.shape
    result = torch.empty_like(squares)
    require_int32((length + 8) * width, 'voxels')
    size = squares.numel()
    arguments = squares, result, size, length, width, spacing
    launch_kernel(_compute_axis_distances, count_blocks(size, BLOCK), *arguments, BLOCK=BLOCK)
    return result
