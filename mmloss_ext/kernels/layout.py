"""The dtypes, shapes and strides that the pixel kernels of all backends share."""

from collections.abc import Sequence

import torch
from torch import Tensor

PixelInputs = tuple[Tensor, Tensor, bool]  # logits, classes and align_corners


def get_class_dtype(num_classes: int) -> torch.dtype:
    return torch.int16 if num_classes < 2**15 else torch.int32


def is_resized(logits: Tensor, classes: Tensor) -> bool:
    source, output = logits.shape, classes.shape  # slicing a `torch.Size` is slow
    return source[2] != output[1] or source[3] != output[2]


def has_large_cells(logits: Tensor, classes: Tensor) -> bool:
    """Whether an interpolation cell covers at least four output pixels on average."""
    source, output = logits.shape, classes.shape
    return output[1] * output[2] >= 4 * source[2] * source[3]


def get_channel_shape(inputs: Sequence[Tensor | float]) -> tuple[int, ...]:
    """The shape `(N, C, P)` to which the contiguous inputs of `evaluate_channels` broadcast."""
    return tuple(map(max, zip(*[x.shape for x in inputs if isinstance(x, Tensor)], strict=True)))


def get_channel_strides(tensor: Tensor) -> tuple[int, int]:
    """The image stride and the channel stride. That of a broadcast dimension is 0."""
    num_images, num_channels, length = tensor.shape
    return num_channels * length if num_images > 1 else 0, length if num_channels > 1 else 0


def get_per_pixel_flags(inputs: Sequence[Tensor | float]) -> tuple[bool | None, ...]:
    """For each input, whether it varies along the pixel dimension; None for a scalar."""
    return tuple(x.shape[2] > 1 if isinstance(x, Tensor) else None for x in inputs)
