"""Batch-hard triplet loss."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..core.distributed import get_world_size
from ..core.embeddings import create_embedding_batch, multiply_full_precision, normalize_rows
from ..core.options import Scheduled, option
from ..core.reduction import Reduction
from .base import EmbeddingLoss


@torch.no_grad()
def _mine_triplets(embeddings: Tensor, labels: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (2, N) indices of each anchor's farthest positive and nearest negative.

    The second result masks the anchors that have both. The search uses squared distances minus the
    anchor's squared norm, which preserves the order within a row. The embeddings are centred first:
    far from the origin, rounding of the dot products would cancel the distances.
    """
    if labels.numel() == 0:
        return labels.expand(2, 0), valid
    centred = embeddings - embeddings.sum(0) / valid.sum().clamp(min=1)
    products = multiply_full_precision(centred, centred.T)
    distances = products.diagonal().contiguous().sub(products, alpha=2)
    same_label = labels[:, None] == labels
    positive_distances = torch.where(same_label, distances, -torch.inf)
    positive_distances.diagonal().fill_(-torch.inf)
    farthest, positives = positive_distances.max(1)
    nearest, negatives = distances.masked_fill_(same_label | ~valid, torch.inf).min(1)
    has_triplet = valid & (farthest != -torch.inf) & (nearest != torch.inf)
    return torch.stack([positives, negatives]), has_triplet


class BatchHardTripletLoss(EmbeddingLoss):
    """Triplet loss of each embedding's farthest positive and nearest negative in the batch.

        loss = max(0, margin + d+ - d-)

    Here d+ and d- are Euclidean distances. An anchor without a positive or a negative has loss 0
    and is excluded from the mean.

    Shape:
        - embeddings: (N, D).
        - labels: (N,) arbitrary integers.
        - output: a scalar, or (N,) if unreduced.

    Reference:
        Hermans et al. 2017, arXiv 1703.07737.

    Example:
        >>> import torch
        >>> from mmloss_ext.nn import BatchHardTripletLoss
        >>> embeddings = torch.tensor([[0.0, 0.0], [3.0, 0.0], [0.0, 1.0]])
        >>> BatchHardTripletLoss(reduction='none')(embeddings, torch.tensor([7, 7, 9]))
        tensor([2.3000, 0.1377, 0.0000])
    """

    margin: Scheduled[float | Literal['soft']] = option(
        0.3, "A number, or 'soft' for softplus(d+ - d-).", at_least=0
    )
    normalize: bool = option(False, 'Scale the embeddings to unit norm first.')
    across_ranks: bool = option(False, 'Mine and reduce over the batches of all ranks.')

    def has_static_shapes(self) -> bool:
        return not (self.across_ranks and get_world_size() > 1)

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        is_distributed = self.across_ranks and get_world_size() > 1
        batch = create_embedding_batch(pred, target, self.ignore_index, is_distributed)
        anchors = normalize_rows(batch.embeddings) if self.normalize else batch.embeddings
        indices, has_triplet = _mine_triplets(anchors, batch.labels, batch.valid)
        mined = anchors.index_select(0, indices.flatten()).view(2, *anchors.shape)
        positive_distance, negative_distance = torch.linalg.vector_norm(anchors - mined, dim=2)
        gap = positive_distance - negative_distance
        losses = softplus(gap) if isinstance(self.margin, str) else (gap + self.margin).relu()
        reduced = reduction.reduce_losses(losses * has_triplet, has_triplet.sum())
        return reduced[batch.local_rows] if reduction.kind == 'none' else reduced
