"""Source indices and weights of a bilinear resize along one axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from .constants import cache_constants, upload_tensor


class AxisTables(NamedTuple):
    """Output `o` interpolates source `lower[o]` and the next one, whose weight is `fraction[o]`.

    The band of source `i` is the outputs with `lower == i`: `starts[i]` to `starts[i + 1]`. The
    fraction is 0 in the last band, which has no next source.
    """

    lower: Tensor
    fraction: Tensor
    starts: Tensor
    max_band_size: int


@cache_constants
def get_axis_tables(
    source: int, output: int, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> AxisTables:
    """The geometry of `F.interpolate` from size `source` to size `output`, computed in float64."""
    index = torch.arange(output, dtype=torch.float64, device='cpu')
    if align_corners:
        position = index * (source - 1) / max(output - 1, 1)
    else:
        position = ((index + 0.5) * source / output - 0.5).clamp(0, source - 1)
    lower = position.int()
    starts = torch.searchsorted(lower, torch.arange(source + 1, device='cpu'), out_int32=True)
    tables = lower, (position - lower).to(dtype), starts
    lower, fraction, uploaded_starts = (upload_tensor(table, device) for table in tables)
    return AxisTables(lower, fraction, uploaded_starts, max_band_size=int(starts.diff().max()))
