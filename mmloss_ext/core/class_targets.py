"""Parses the targets of a classification loss, in the conventions of detection heads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops.labels import encode_labels_lazily
from ..ops.primitive import get_result_dtype
from .class_table import get_class_table
from .reduction import Count, align_weight
from .soft_targets import check_probabilities, check_single_label

_MIN_ROW_SOFTMAX_CLASSES = 16  # with fewer classes, torch's softmax is faster on the transpose


class Targets(NamedTuple):
    values: Tensor  # labels with -1 for ignored ones, or soft targets
    weight: Tensor | None
    divisor: Count  # the number of element-wise losses that are not ignored
    soft: bool = False
    columns: Tensor | None = None  # for labels under a sigmoid: the class index of each column

    @property
    def operands(self) -> tuple[Tensor, Tensor | float]:
        return self.values, 0.0 if self.columns is None else self.columns

    def get_valid_weight(self) -> Tensor | None:
        """Return the weight, with 0 for ignored labels. Sigmoid formulas mask those themselves."""
        if self.soft:
            return self.weight
        if self.weight is None:
            return self.values.float().clamp(max=0).add_(1)  # faster than casting a comparison
        weight = self.weight.to(get_result_dtype(self.weight))
        return ops.threshold_to_zero(weight, self.values.float(), -1)


def read_targets(
    pred: Tensor, target: Tensor, weight: Tensor | None, use_sigmoid: bool, ignore_index: int
) -> Targets:
    """Validate `target` as labels or as probabilities, and align `weight` with the losses."""
    if not isinstance(target, Tensor):
        raise ValueError(
            f'target has type {type(target).__name__}, expected Tensor. A head that passes '
            '(labels, scores), such as GFL or RTMDet, requires ClsQualityFocalLoss.'
        )
    if not use_sigmoid and (pred.ndim < 2 or pred.shape[1] < 2):
        raise ValueError(
            f'pred has shape {tuple(pred.shape)}, but a softmax requires at least 2 classes in '
            'dimension 1. Set use_sigmoid=True.'
        )
    shape = tuple(pred.shape)  # slicing a `torch.Size` is slow
    label_shape = shape[:-1] if use_sigmoid else shape[:1] + shape[2:]
    loss_shape = shape if use_sigmoid else label_shape
    weight = align_weight(weight, loss_shape)
    if target.shape == shape:
        check_probabilities('target', target, 'Labels must have one dimension fewer than pred.')
        if not use_sigmoid and target.numel():
            check_single_label((target >= 1).sum(1).amax(), target.shape[1])
        return Targets(target, weight, math.prod(loss_shape), soft=True)
    if target.shape != label_shape:
        raise ValueError(
            f'target has shape {tuple(target.shape)}, expected {label_shape} for labels or '
            f'{shape} for probabilities.'
        )
    if not use_sigmoid:
        labels, get_count = encode_labels_lazily(target, shape[1], ignore_index)
        return Targets(labels, weight, get_count)
    num_classes = shape[-1]  # the label `num_classes` is the background
    labels, get_count = encode_labels_lazily(target, num_classes + 1, ignore_index)
    columns = get_column_indices(pred)
    return Targets(labels.unsqueeze(-1), weight, lambda: get_count() * num_classes, columns=columns)


def get_column_indices(pred: Tensor) -> Tensor:
    """Return the class indices of the last dimension of `pred`, as float32."""
    return get_class_table(range(pred.shape[-1]), pred.device, torch.float32)


def compute_log_softmax(pred: Tensor, targets: Targets, weight: Tensor | None) -> Tensor:
    """`weight` is `targets.get_valid_weight()`. The result is 0 in ignored and zero-weight rows."""
    logits = pred.to(get_result_dtype(pred))
    if weight is not None and not weight.requires_grad:
        mask = weight.to(logits.dtype).abs()
    elif targets.soft:
        return logits.log_softmax(1)
    else:
        mask = targets.values + 1.0
    if logits.ndim == 2 and logits.shape[1] < _MIN_ROW_SOFTMAX_CLASSES and logits.shape[0]:
        return ops.compute_masked_log_softmax(logits.T[None], mask[None]).squeeze(0).T
    return ops.compute_masked_log_softmax(logits, mask)
