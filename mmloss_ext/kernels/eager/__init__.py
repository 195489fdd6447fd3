"""The torch backend, for float64 and for every device without fused kernels."""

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
from .pixels import sum_onto_source, sum_over_classes
from .prediction import count_class_pixels, predict_classes
from .softmax import Softmax, compute_row_normalizers, compute_softmax

NAME = 'torch'
IS_FUSED = False
SORT_CHUNK_SIZE = 1 << 26


def get_unsupported_reason(device: torch.device) -> str | None:
    return None


def cast_to_supported_dtype(tensor: Tensor) -> Tensor:
    return tensor
