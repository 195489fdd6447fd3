"""Vector loads and stores, of `VECTOR_SIZE` adjacent elements for each thread.

A kernel has two paths in one binary. Its argument `vector_size` is the number of leading elements
whose addresses the host has found aligned. A block within them takes the vector path, and any other
block the scalar path. So an address or a size never triggers a compilation, and one aligned input
with a partial last block verifies both paths.
"""

from collections.abc import Iterable

import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .runtime import device_function

VECTOR_SIZE = 4


def are_aligned(tensors: Iterable[Tensor]) -> bool:
    """Whether each of `tensors` starts at a multiple of 16 bytes, as a new allocation does."""
    return not any([x.data_ptr() % 16 for x in tensors])


@device_function
def get_pointers(base: tensor, offset: tensor, IS_VECTOR: tl.constexpr) -> tensor:
    """`base + offset`. With `IS_VECTOR`, each four pointers must be adjacent and aligned."""
    pointers = base + offset
    if IS_VECTOR:
        BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
        if BITS >= 32:
            pointers = tl.multiple_of(pointers, 16)
        elif BITS == 16:
            pointers = tl.multiple_of(pointers, 8)
        else:
            pointers = tl.multiple_of(pointers, 4)
        pointers = tl.max_contiguous(pointers, 4)
    return pointers


@device_function
def load_block(base: tensor, offset: tensor, IS_VECTOR: tl.constexpr) -> tensor:
    return tl.load(get_pointers(base, offset, IS_VECTOR))


@device_function
def store_block(
    base: tensor, offset: tensor, values: tensor, mask: tensor, IS_VECTOR: tl.constexpr
) -> None:
    tl.store(get_pointers(base, offset, IS_VECTOR), values, mask=mask)


@device_function
def get_bounds_mask(index: tensor, size: tensor, IS_VECTOR: tl.constexpr) -> tensor:
    """`index < size`. The vector path needs a constant mask, and its blocks are full."""
    mask = index < size
    if IS_VECTOR:
        mask = tl.zeros_like(index) == 0
    return mask
