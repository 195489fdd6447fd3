"""Differentiable primitives. They select a backend and contain no loss-specific logic."""

# ruff: noqa: F401
from ..kernels.eager.plan import threshold_to_zero
from .backend import get_backend
from .channels import compute_log_sum, map_channels
from .counting import (
    Selection,
    compute_cumulative_weights,
    gather_by_group,
    select_hardest,
    select_hardest_mask,
    sum_by_group,
)
from .deferred_checks import check_range, defer_check, finish_checks
from .distance import compute_squared_distances
from .formula import Columns, map_formula, sum_formula, sum_formula_with_gradient
from .gradients import forbid_double_backward
from .labels import encode_labels, find_masked_max, read_labels, to_integer_labels
from .pixels import (
    Softmax,
    compute_upsample_gradient,
    run_softmax_pass,
    sum_over_classes,
    upsample_channels,
    upsample_plane,
)
from .prediction import Resize, ResizePlan, count_class_pixels, predict_classes
from .primitive import cast_scalar, is_scalar, is_tracing
from .skeleton import OUTSIDE, compute_soft_skeleton
from .softmax import compute_cross_entropy_term, compute_masked_log_softmax, compute_row_normalizers
