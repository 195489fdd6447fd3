"""mmdet's `RandomSampler` for all images of a batch, with one device synchronization."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .ground_truth import upload


@dataclass
class BatchSample:
    """The sampled priors of a batch, and their counts per image."""

    pos_counts: list[int]
    neg_counts: list[int]
    prior_count: int
    flat_indices: Tensor  # into `(images, 2, priors)`: positive priors, then negative priors

    def get_indices(self) -> tuple[Tensor, Tensor]:
        """The image and prior indices. Each image has its positives first, in ascending order."""
        return self.flat_indices // (2 * self.prior_count), self.flat_indices % self.prior_count

    def create_masks(self) -> tuple[Tensor, Tensor]:
        """The `(images, priors)` masks of the positive and of the negative samples."""
        shape = len(self.pos_counts), 2, self.prior_count
        masks = self.flat_indices.new_zeros(shape, dtype=torch.bool)
        masks.view(-1).scatter_(0, self.flat_indices, True)
        return masks[:, 0], masks[:, 1]


def _draw_ranks(count: int, quota: int) -> np.ndarray:
    """At most `quota` of `range(count)`, in ascending order."""
    if count <= quota:
        return np.arange(count, dtype=np.int64)
    return np.sort(np.asarray(torch.randperm(count))[:quota])


@torch.compiler.disable
def sample_randomly(
    gt_inds: Tensor, num: int, pos_fraction: float, neg_pos_ub: float = -1
) -> BatchSample:
    """Sample from `(images, priors)` assignments. The options are those of `RandomSampler`.

    The samples and the use of torch's random stream equal those of one stock call per image.
    """
    image_count, prior_count = gt_inds.shape
    if not gt_inds.numel():
        return BatchSample([0] * image_count, [0] * image_count, prior_count, gt_inds.flatten())
    masks = torch.stack([gt_inds > 0, gt_inds == 0], 1)
    totals = masks.flatten().cumsum(0)
    ends = totals.view(masks.shape)[..., -1].tolist()
    pos_counts, neg_counts, ranks = [], [], []
    start = 0
    for pos_end, neg_end in ends:
        positives = _draw_ranks(pos_end - start, int(num * pos_fraction))
        neg_quota = num - len(positives)
        if neg_pos_ub >= 0:
            neg_quota = min(neg_quota, int(neg_pos_ub * max(len(positives), 1)))
        negatives = _draw_ranks(neg_end - pos_end, neg_quota)
        pos_counts.append(len(positives))
        neg_counts.append(len(negatives))
        ranks += [positives + start, negatives + pos_end]
        start = neg_end
    flat_ranks = upload(torch.from_numpy(np.concatenate(ranks)), totals.device)
    flat_indices = torch.searchsorted(totals, flat_ranks, right=True)
    return BatchSample(pos_counts, neg_counts, prior_count, flat_indices)
