"""The exact Euclidean distance transform."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..core.checks import check_number


@torch.compiler.disable
def distance_transform(mask: Tensor, spacing: Sequence[float] = (1, 1)) -> Tensor:
    """Return each element's distance to the nearest 0 of `mask`, as SciPy does, on its device.

    `spacing` has the pixel size along each spatial axis. The spatial axes are the last ones, so a
    volume requires three values. In an image without a 0, the distances are infinite.
    """
    if not 0 < len(spacing) <= mask.ndim:
        raise ValueError(f'spacing={spacing} must have 1 to {mask.ndim} values, one for each axis.')
    for size in spacing:
        check_number('spacing', size, exclusive_low=True)
    dtype = torch.promote_types(mask.dtype, torch.float32)
    seeds = torch.zeros_like(mask, dtype=dtype).masked_fill_(mask.bool(), torch.inf)
    return ops.compute_squared_distances(seeds, spacing).sqrt_()
