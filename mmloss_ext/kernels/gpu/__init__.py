"""Triton kernels. They accumulate in float32, use no float atomics and never synchronize.

One source supports Triton 2.1 and later, so the kernels use only the features of 2.1: no tuple as
an argument or a variable, no histogram and no scan. They do not invert a mask with `~`, which the
interpreter of 3.1 does not support. `make test-triton` compiles them on old and new versions.
"""

import os

import torch
import triton

# With an older version, the imports below would raise a less specific error.
if tuple(map(int, triton.__version__.split('.')[:2])) < (2, 1):
    raise ImportError(f'the kernels need Triton 2.1 or later, not {triton.__version__}')

from ..eager.counting import compute_cumulative_weights  # torch's sort is fast
from .channels import evaluate_channels
from .counting import encode_labels, gather_by_group, sum_by_group
from .distance import compute_axis_distances
from .formula import evaluate_formula
from .pixels import compute_softmax, sum_onto_source, sum_over_classes
from .prediction import count_class_pixels, predict_classes
from .rows import compute_row_normalizers
from .runtime import cast_to_supported_dtype, get_capability
from .selection import select_hardest

NAME = 'triton'
IS_FUSED = True
SORT_CHUNK_SIZE = 1 << 23


def get_unsupported_reason(device: torch.device) -> str | None:
    if os.environ.get('TRITON_INTERPRET') == '1':
        return None
    if device.type != 'cuda' or torch.version.hip is not None:
        return 'the Triton kernels support only NVIDIA GPUs'
    major, minor = get_capability(device)
    if major < 7:
        return f'Triton needs compute capability 7.0 or later, and this GPU has {major}.{minor}'
    return None
