"""Per-class options as cached tensors, which avoids a host-to-device copy on each call."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.constants import get_constant
from ..ops.primitive import is_tracing, stack_scalars

PerClass = Sequence[float] | Tensor
ClassWeights = PerClass | str | Path | None

_HASHABLE_TYPES = range, tuple, float


def get_class_table(values: object, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Convert a scalar, a sequence or a tensor. The result is shared, and must not be modified."""
    if isinstance(values, Tensor):
        return values.to(device, dtype)
    if not isinstance(values, _HASHABLE_TYPES) and isinstance(values, Iterable):
        values = tuple(values)
    if not is_tracing():
        return get_constant(values, dtype, device)
    if isinstance(values, tuple) and any(isinstance(x, Tensor) for x in values):
        return stack_scalars(values, dtype).to(device, non_blocking=True)
    return torch.tensor(values, dtype=dtype, device=device)
