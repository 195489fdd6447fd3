"""Batch validation, norms and matrix products for the embedding losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from .distributed import gather_batch


class EmbeddingBatch(NamedTuple):
    embeddings: Tensor  # float32 or float64; 0 where ignored
    labels: Tensor  # int64
    valid: Tensor
    local_rows: slice  # the rows that this rank contributed


def create_embedding_batch(
    embeddings: Tensor, labels: Tensor, ignore_index: int, across_ranks: bool
) -> EmbeddingBatch:
    if embeddings.ndim != 2 or not embeddings.is_floating_point():
        raise ValueError(
            f'embeddings must be floats of shape (N, D), got {embeddings.dtype} of shape '
            f'{tuple(embeddings.shape)}.'
        )
    if labels.shape != embeddings.shape[:1]:
        raise ValueError(
            f'labels must be {embeddings.shape[0]} integers, one per embedding, got '
            f'{labels.dtype} of shape {tuple(labels.shape)}.'
        )
    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    labels = ops.to_integer_labels(labels).long()
    local_rows = slice(None)
    if across_ranks:
        embeddings, labels, local_rows = gather_batch(embeddings, labels)
    valid = labels != ignore_index
    embeddings = ops.threshold_to_zero(embeddings, valid.to(embeddings.dtype)[:, None], 0)
    return EmbeddingBatch(embeddings, labels, valid, local_rows)


def compute_row_norms(rows: Tensor) -> Tensor:
    """Return the `(N, 1)` L2 norms, with 1 for a zero row. An epsilon inflates its gradient."""
    return torch.threshold(torch.linalg.vector_norm(rows, dim=1, keepdim=True), 0, 1)


def normalize_rows(rows: Tensor) -> Tensor:
    return rows / compute_row_norms(rows)


def multiply_full_precision(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` without a gradient. Autocast does not apply to a call with `out`."""
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))
