"""Validates the shapes of logits and targets, and converts them to the layout of the kernels."""

import math

import torch
from torch import Tensor

from .. import ops
from ..kernels.expr import Expr, where
from .soft_targets import TOLERANCE

_OUT_OF_RANGE_CODE = 2.0**24


def _create_shape_error(
    logit_shape: torch.Size, label_shape: torch.Size, reason: str
) -> ValueError:
    shapes = f'logits {tuple(logit_shape)} and labels {tuple(label_shape)}'
    return ValueError(f'The shapes of {shapes} {reason}')


def parse_labels(logits: Tensor, labels: Tensor) -> tuple[Tensor, bool]:
    """Return `labels` with a channel dimension, and whether they are per-channel targets."""
    if logits.ndim < 2 or not logits.is_floating_point():
        raise ValueError(
            f'logits must be floats of shape (N, C, ...), got {logits.dtype} {tuple(logits.shape)}.'
        )
    shapes = logits.shape, labels.shape
    if labels.ndim == logits.ndim - 1:
        labels = labels.unsqueeze(1)
    num_channels = logits.shape[1]
    if (
        labels.ndim != logits.ndim
        or labels.shape[0] != logits.shape[0]
        or labels.shape[1] not in (1, num_channels)
        or (labels.ndim not in (4, 5) and labels.shape[2:] != logits.shape[2:])
    ):
        raise _create_shape_error(
            *shapes,
            'do not match. For logits (N, C, h, w), expected labels (N, H, W) or soft '
            'targets (N, C, H, W). Only images and volumes are resized.',
        )
    if labels.ndim == 3 and labels.shape[1] > 1:
        raise _create_shape_error(
            *shapes,
            'are ambiguous. For binary images, pass logits[:, None]. For 1-D soft '
            'targets, add a last dimension of size 1 to both.',
        )
    if num_channels == 0 or (logits.numel() == 0 and labels.numel() > 0):
        raise _create_shape_error(*shapes, 'do not match: expected non-empty logits to resize.')
    return labels, labels.shape[1] > 1 or (num_channels == 1 and labels.is_floating_point())


def to_image_layout(logits: Tensor, size: torch.Size, align_corners: bool) -> tuple[Tensor, tuple]:
    """Return `(M, C, h, w)` logits, and the shape `(M, H, W)` for labels of shape `(N, *size)`.

    Trilinear interpolation is linear interpolation in depth followed by bilinear interpolation. So
    a low-resolution volume is resized in depth only, and its slices become images.
    """
    batch_size = logits.shape[0]
    if logits.ndim == 2:
        return logits.T[None, :, None], (1, 1, batch_size)
    if logits.ndim == 4:
        return logits, (batch_size, *size)
    if logits.shape[2:] == size:
        image_size = math.prod(size[:-1]), size[-1]
        return logits.reshape(*logits.shape[:2], *image_size), (batch_size, *image_size)
    slices = logits.flatten(3)
    valid = slices.new_ones((), dtype=torch.bool).expand(batch_size, size[0], slices.shape[3])
    slices = ops.upsample_channels(slices, valid, align_corners).unflatten(3, logits.shape[3:])
    return slices.transpose(1, 2).flatten(0, 1), (batch_size * size[0], *size[1:])


def _encode_target(target: Expr, *, ignore_index: int) -> Expr:
    is_in_range = (target >= -TOLERANCE) & (target <= 1 + TOLERANCE)
    code = where(is_in_range, where(target >= 1, 1, 0), _OUT_OF_RANGE_CODE)
    if ignore_index in (0, 1):
        return code
    return where(target == ignore_index, -(_OUT_OF_RANGE_CODE**2), code)


def compute_target_codes(targets: Tensor, ignore_index: int) -> Tensor:
    """Summarize each pixel's targets in one number: the count of the channels that are 1.

    Each target outside [0, 1] adds `_OUT_OF_RANGE_CODE`. The code is negative if any target equals
    `ignore_index`.
    """
    targets = targets.detach()
    return ops.map_channels(_encode_target, targets, over='channels', ignore_index=ignore_index)


def are_known_valid(targets: Tensor) -> bool:
    """A fast path that skips the codes on Numba, where reading values needs no synchronization."""
    if ops.is_tracing() or ops.get_backend(targets).NAME != 'numba':
        return False
    low, high = targets.detach().aminmax()
    return -TOLERANCE <= low.item() <= high.item() <= 1 + TOLERANCE


def get_valid_mask(targets: Tensor, codes: Tensor) -> Tensor:
    """Return the mask of the pixels that are not ignored, and check the range of their targets."""

    def find_out_of_range_target() -> Tensor:
        image_codes, pixel_indices = codes.max(2, keepdim=True)
        candidates = targets.detach().take_along_dim(pixel_indices, 2)
        values = candidates.index_select(0, image_codes.argmax().view(1)).flatten().float()
        distances = (values - 0.5).abs().nan_to_num(math.inf)
        return values.gather(0, distances.argmax().view(1))[0]

    message = 'Found the soft target {}, but targets must lie in [0, 1] or equal ignore_index.'
    ops.defer_check(codes.amax() >= _OUT_OF_RANGE_CODE, message, find_out_of_range_target)
    return codes >= 0
