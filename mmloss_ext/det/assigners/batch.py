"""The inputs and the result of an assignment, with a leading image dimension.

`gt_inds` follows mmdet: the 1-based index of a prior's box, 0 for background, or -1 for an ignored
prior.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import get_backend
from .ground_truth import GroundTruthBatch


def is_launch_bound(tensor: Tensor) -> bool:
    """Whether launches and synchronizations cost more than computing on padding, as on a GPU."""
    return not tensor.is_cpu or get_backend(tensor).NAME == 'triton'


class BatchAssignment(NamedTuple):
    """The fields of mmdet's `AssignResult`, each `(images, priors)`."""

    gt_inds: Tensor
    max_overlaps: Tensor
    assign_metrics: Tensor | None = None  # only from `FusedTaskAlignedAssigner`

    def scatter_priors(
        self, indices: Tensor, prior_count: int, gt_ind: int, overlap: float
    ) -> 'BatchAssignment':
        """Undo `select_priors(indices)`. The other priors get `gt_ind` and `overlap`."""
        fields = [
            x.new_full((len(x), prior_count), value).index_copy_(1, indices, x)
            for x, value in zip(self, (gt_ind, overlap, 0), strict=True)
            if x is not None
        ]
        return BatchAssignment(*fields)


def concatenate_assignments(results: Sequence[BatchAssignment]) -> BatchAssignment:
    if len(results) == 1:
        return results[0]
    return BatchAssignment(*(torch.cat(x) for x in zip(*results, strict=True) if x[0] is not None))


@dataclass
class AssignerInputs:
    """The arguments of `Assigner.assign_batch`. Shared `priors` have an image dimension of 1."""

    priors: Tensor
    gt: GroundTruthBatch
    pred_boxes: Tensor | None
    scores: Tensor | None
    level_sizes: Sequence[int]
    alpha: float
    beta: float
    is_invalid: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The image count and the prior count."""
        return len(self.gt.counts), self.priors.shape[1]

    @property
    def is_empty(self) -> bool:
        return not any(self.gt.counts) or not self.priors.shape[1]

    def get_predictions(self) -> tuple[Tensor, Tensor]:
        if self.pred_boxes is None or self.scores is None:
            raise ValueError('This assigner needs pred_boxes and scores, got None.')
        return self.pred_boxes, self.scores

    def create_background_assignment(self) -> BatchAssignment:
        dtype = torch.promote_types(self.priors.dtype, torch.float32)
        overlaps = self.priors.new_zeros(self.shape, dtype=dtype)
        return BatchAssignment(overlaps.long(), overlaps)

    def select_image(self, index: int) -> 'AssignerInputs':
        if len(self.gt.counts) == 1:
            return self
        image = slice(index, index + 1)
        return replace(
            self,
            priors=self.priors if len(self.priors) == 1 else self.priors[image],
            gt=self.gt.select_image(index),
            pred_boxes=None if self.pred_boxes is None else self.pred_boxes[image],
            scores=None if self.scores is None else self.scores[image],
        )

    def select_priors(self, indices: Tensor) -> 'AssignerInputs':
        """Keep the priors at the ascending `indices`, of a single image on the CPU."""
        level_sizes = self.level_sizes
        if level_sizes:
            bounds = torch.tensor([0, *accumulate(level_sizes)])
            level_sizes = torch.searchsorted(indices, bounds).diff().tolist()
        priors, pred_boxes, scores = (
            None if x is None else x[0].index_select(0, indices)[None]
            for x in (self.priors, self.pred_boxes, self.scores)
        )
        assert priors is not None
        return replace(
            self, priors=priors, pred_boxes=pred_boxes, scores=scores, level_sizes=level_sizes
        )
