"""Validates labels, and encodes them for the kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.layout import get_class_dtype
from .backend import get_backend
from .deferred_checks import defer_check
from .primitive import Floats, Primitive, Tensors, TensorSpec, is_tracing


def find_masked_max(values: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum of `values[mask]`, or NaN if it contains one, for an error message."""
    return torch.where(mask, values.double(), -torch.inf).amax()


def to_integer_labels(labels: Tensor) -> Tensor:
    """Cast floating-point `labels` to int64. A fractional value is a deferred error."""
    if not labels.is_floating_point() or labels.numel() == 0:
        return labels
    integers = labels.long()
    is_fractional = integers != labels
    defer_check(
        is_fractional.any(),
        "Found label {}, but labels must be integer-valued. Resize a mask with mode='nearest', "
        'or pass soft targets with the shape of the prediction.',
        lambda: find_masked_max(labels, is_fractional),
    )
    return integers


@dataclass
class _EncodeLabels(Primitive, name='encode_labels'):
    """Returns the class indices, and the counts of valid and of out-of-range labels."""

    num_classes: int
    ignore_index: int

    def compute(self, tensors: Tensors, scalars: Floats) -> Tensors:
        backend = get_backend(*tensors)
        classes, _, counts = backend.encode_labels(*tensors, self.num_classes, self.ignore_index)
        return classes, counts

    def describe_outputs(self, tensors: Tensors) -> list[TensorSpec]:
        classes = TensorSpec(tensors[0].shape, get_class_dtype(self.num_classes))
        return [classes, TensorSpec((2,), torch.int64)]


def _encode_and_validate(
    labels: Tensor, num_classes: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the results of `_EncodeLabels`, and the valid mask if a fused kernel computes it."""
    labels = to_integer_labels(labels)
    if labels.numel() == 0:
        return labels.short(), labels.new_zeros(2, dtype=torch.int64), None
    num_classes = int(num_classes)
    if is_tracing():
        valid = None
        classes, counts = _EncodeLabels(num_classes, ignore_index)(labels)
    else:
        backend = get_backend(labels)
        classes, valid, counts = backend.encode_labels(labels, num_classes, ignore_index)
    defer_check(
        counts,
        f'Found label {{}}, but there are {num_classes} classes (0 to {num_classes - 1}) and '
        f'ignore_index={ignore_index}. Correct num_classes or ignore_index, or remap the labels.',
        lambda: _find_out_of_range_label(labels.long(), num_classes, ignore_index),
    )
    return classes, counts, valid


def _find_out_of_range_label(labels: Tensor, num_classes: int, ignore_index: int) -> Tensor:
    is_out_of_range = (labels != ignore_index) & ((labels < 0) | (labels >= num_classes))
    return find_masked_max(labels, is_out_of_range)


def encode_labels(labels: Tensor, num_classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return the class indices, with -1 for ignored labels, and the number of valid labels.

    An out-of-range label is a deferred error. It becomes -1 too, so that no kernel indexes with it.
    """
    classes, get_valid_count = encode_labels_lazily(labels, num_classes, ignore_index)
    return classes, get_valid_count()


def encode_labels_lazily(
    labels: Tensor, num_classes: int, ignore_index: int
) -> tuple[Tensor, Callable[[], Tensor]]:
    """`encode_labels` with the count as a function, for a caller that may not need it."""
    classes, counts, _ = _encode_and_validate(labels, num_classes, ignore_index)
    return classes, lambda: counts[0]


def read_labels(labels: Tensor, num_classes: int, ignore_index: int) -> Tensors:
    """Return the results of `encode_labels`, and the mask of the valid labels."""
    classes, counts, valid = _encode_and_validate(labels, num_classes, ignore_index)
    return classes, counts[0], classes >= 0 if valid is None else valid
