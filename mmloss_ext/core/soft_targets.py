"""Validation of targets that hold probabilities."""

import torch
from torch import Tensor

from .. import ops

TOLERANCE = 1e-3  # rounding errors of a resize or an IoU can exceed [0, 1]


def check_probabilities(name: str, values: Tensor, hint: str) -> None:
    if values.numel() and values.dtype != torch.bool:
        message = f'{name} ranges from {{}} to {{}}, but must lie in [0, 1]. {hint}'
        ops.check_range(values.float(), -TOLERANCE, 1 + TOLERANCE, message)


def check_single_label(max_positive_count: Tensor, class_count: int) -> None:
    """Reject multi-label targets under a softmax along dimension 1.

    A binary mask with the shape of the prediction would otherwise be read as soft targets.
    """
    ops.defer_check(
        max_positive_count > 1,
        f'target is 1 for {{}} of {int(class_count)} classes of one element, but a softmax allows '
        'at most 1. For multi-label targets, set use_sigmoid=True. For a binary mask, add a '
        'channel dimension: logits[:, None].',
        max_positive_count.detach,
    )
