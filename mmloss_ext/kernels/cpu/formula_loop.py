"""Template: evaluates an element-wise formula, one block of 16 elements of a line at a time.

`evaluate_block` is generated. It loads the inputs, stores the outputs and returns a vector to sum.
"""

from collections.abc import Callable

import numpy as np  # noqa: F401  (the generated code uses its scalar types)

from mmloss_ext.kernels.cpu import simd

evaluate_block: Callable = NotImplemented

_BLOCKS_PER_SUM = 64  # the float32 partial sums are added to a float64 total at this interval


@simd.kernel
def run_formula(start: int, stop: int, geometry: tuple, addresses: tuple, scalars: tuple) -> float:
    """`geometry` ends with the line count and the line length. The range divides the larger one."""
    lines, span = (0, geometry[-2]), (start, stop)
    if geometry[-2] > geometry[-1]:
        lines, span = span, (0, geometry[-1])
    total, partial, block_count = 0.0, simd.broadcast(0.0), 0
    for line in range(lines[0], lines[1]):
        for index in range(span[0], span[1], simd.WIDTH):
            count = min(simd.WIDTH, span[1] - index)
            value = evaluate_block(line, index, count, geometry, addresses, scalars)
            partial += simd.where(simd.mask_first(count), value, 0.0)
            block_count += 1
            if block_count == _BLOCKS_PER_SUM:
                total += simd.reduce_sum(partial)
                partial, block_count = simd.broadcast(0.0), 0
    return total + simd.reduce_sum(partial)
