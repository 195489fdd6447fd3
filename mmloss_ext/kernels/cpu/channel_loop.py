"""Template: evaluates a formula over tiles of pixels, channel by channel.

`evaluate_tile` is generated. It stores the outputs of one channel of a tile, and their sums.
"""

from collections.abc import Callable

import numpy as np

from mmloss_ext.kernels.cpu import simd

evaluate_tile: Callable = NotImplemented


@simd.kernel
def run_formula(
    first: int, last: int, length: int, size: int, arrays: tuple, scalars: tuple, sums: np.ndarray
) -> None:
    """Process the tiles from `first` to `last`, exclusive. A tile has `size` pixels."""
    for index in range(first, last):
        image, tile = divmod(index, sums.shape[1])
        start, stop = tile * size, min((tile + 1) * size, length)
        for channel in range(sums.shape[2]):
            evaluate_tile(image, channel, start, stop, arrays, scalars, sums[image, tile, channel])
