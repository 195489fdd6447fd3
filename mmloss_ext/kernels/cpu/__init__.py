"""The Numba backend."""

import numba  # a missing Numba must fail here, where the backend is selected
import torch
from torch import Tensor

from .channels import evaluate_channels
from .counting import (
    compute_cumulative_weights,
    encode_labels,
    gather_by_group,
    select_hardest,
    sum_by_group,
)
from .distance import compute_axis_distances
from .formula import evaluate_formula
from .pixels import compute_softmax, sum_onto_source, sum_over_classes
from .prediction import count_class_pixels, predict_classes
from .rows import compute_row_normalizers

NAME = 'numba'
IS_FUSED = True
SORT_CHUNK_SIZE = 1 << 18


def get_unsupported_reason(device: torch.device) -> str | None:
    return None if device.type == 'cpu' else 'the Numba kernels support only the CPU'


def cast_to_supported_dtype(tensor: Tensor) -> Tensor:
    """Numba has no half-precision types."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
