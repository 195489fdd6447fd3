"""Assignment in which each box selects its k priors of lowest cost. k is the sum of its top IoUs.

The class cost of a pair is a sum over all classes. It is computed as the prior's background cost,
with the term of the box's class replaced, so that no matrix has a class dimension.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from ...core.options import Scheduled, option
from ...kernels import expr
from ...kernels.constants import get_constant
from ...kernels.expr import Expr, where
from ...nn.box_iou import Box
from ...ops import Columns, map_formula
from . import batch, pairwise, selection
from .batch import AssignerInputs, BatchAssignment
from .ground_truth import GroundTruthBatch, gather_rows
from .pairwise import compute_margin, to_row_operand, to_row_scalars

if TYPE_CHECKING:
    from mmdet.models.task_modules import AssignResult
    from mmengine.structures import InstanceData

_MAX_COST = 3.4e38  # the cost of a distant prior overflows float32
_EXCLUDED_COST = 3.402e38  # of an excluded prior, and of a padding row
_EXCLUDED_OVERLAP = -1e-30  # its sign marks an excluded prior, and it does not change k


def _compute_background_cost(score: Expr, *, options: '_DynamicK') -> Expr:
    return options.compute_class_cost(score, None)


def _mark_candidate(prior: Box, box: Box, *, options: '_DynamicK', is_box_type: bool) -> Expr:
    return where(options.is_candidate(prior, box, is_box_type), 1, 0)


def _compute_negative_cost(
    prior: Box,
    box: Box,
    region: tuple,
    box_ind: Expr,
    score: Expr,
    iou: Expr,
    base: Expr,
    *,
    options: '_DynamicK',
) -> Expr:
    """`region` is a centre, or a box. `base` is the background cost, summed over the classes."""
    centre = region if len(region) == 2 else pairwise.compute_centre(region)
    class_cost = base - options.compute_class_cost(score, None)
    class_cost += options.compute_class_cost(score, iou)
    cost = class_cost - options.iou_weight * expr.log(iou + 1e-7)
    cost = expr.minimum(cost + options.compute_position_cost(prior, box, centre), _MAX_COST)
    return -where((iou < 0) | (box_ind == 0), _EXCLUDED_COST, cost)


def _compute_vote(negative_cost: Expr, rank: Expr, k: Expr, box_ind: Expr, box_count: Expr) -> Expr:
    """`box_count + box_ind` for a match, so that a sum of several exceeds `2 * box_count`."""
    is_match = ((rank == 1) | (rank <= k)) & (negative_cost != -_EXCLUDED_COST)
    return where(is_match, box_count + box_ind, 0)


def _resolve_votes(votes: Expr, best_ind: Expr, box_count: Expr) -> Expr:
    """A prior with several matches goes to the box of lowest cost, even if that is not a match."""
    return where(votes > 2 * box_count, best_ind, expr.maximum(votes - box_count, 0))


def _select_overlap(iou: Expr, votes: Expr, max_votes: Expr, unassigned: Expr) -> Expr:
    """In an image without a match, mmdet's overlaps are 0."""
    return where(votes > 0, iou, where(max_votes > 0, unassigned, 0))


class _DynamicK(pairwise.Assigner):
    iou_weight: Scheduled[float] = option(3.0, 'The weight of -ln IoU in the cost.', at_least=0)

    unassigned_overlap: ClassVar[float] = selection.UNASSIGNED_OVERLAP
    max_k_option: ClassVar[str]  # the name of the option for the number of IoUs in the sum

    def is_candidate(self, prior: Box, box: Box, is_box_type: bool) -> Expr:
        """`is_box_type` is whether the boxes came as mmdet's box class and not as a tensor."""
        raise NotImplementedError

    def compute_class_cost(self, score: Expr, iou: Expr | None) -> Expr:
        """One class's term. `iou` is None unless it is the class of the box."""
        raise NotImplementedError

    def compute_position_cost(self, prior: Box, box: Box, centre: tuple) -> Expr:
        raise NotImplementedError

    def get_centres(self, gt: GroundTruthBatch) -> Tensor | None:
        """The centres for the position cost, or None for those of the boxes."""
        return None

    def assign(
        self,
        pred_instances: 'InstanceData',
        gt_instances: 'InstanceData',
        gt_instances_ignore: 'InstanceData | None' = None,
        **_: object,
    ) -> 'AssignResult':
        return self._assign_instances(pred_instances, gt_instances, gt_instances_ignore)

    def _assign_priors(self, inputs: AssignerInputs) -> BatchAssignment:
        inputs = replace(inputs, priors=inputs.priors.float())
        ignored = None
        if self.ignore_iof_thr > 0:  # a prior is (x, y, stride, stride); its area is its grid cell
            points, strides = inputs.priors.split(2, dim=2)
            cells = torch.cat([points.add(strides, alpha=side) for side in (-0.5, 0.5)], 2)
            ignored = self.find_ignored_priors(cells, inputs.gt)
        if inputs.is_empty:
            result = inputs.create_background_assignment()
        else:
            result = self._match_candidates(inputs, self._find_excluded_priors(inputs, ignored))
        if ignored is not None:
            result.gt_inds.masked_fill_(ignored, -1)
        return result

    def _find_excluded_priors(self, inputs: AssignerInputs, ignored: Tensor | None) -> Tensor:
        """The mask of the priors that are ignored, invalid, or a candidate of no box."""
        priors, gt = inputs.priors, inputs.gt
        kwargs: dict = self.get_formula_kwargs() | {'is_box_type': gt.is_box_type}
        columns = pairwise.to_column_operand(priors)
        is_excluded = None
        for rows in pairwise.split_rows(gt.boxes, priors.shape[1], len(priors) > 1):
            boxes, weight = to_row_operand(gt.boxes[:, rows]), pairwise.get_row_weight(gt, rows)
            marks = map_formula(_mark_candidate, columns, boxes, weight=weight, **kwargs)
            is_outside = marks.amax(1) == 0
            is_excluded = is_outside if is_excluded is None else is_excluded & is_outside
        assert is_excluded is not None
        for mask in ignored, inputs.is_invalid:
            if mask is not None:
                is_excluded |= mask
        return is_excluded

    def _match_candidates(self, inputs: AssignerInputs, is_excluded: Tensor) -> BatchAssignment:
        """A GPU masks the excluded priors. The CPU removes them, which needs no synchronization."""
        if batch.is_launch_bound(is_excluded):
            return self._match_priors(inputs, is_excluded)
        indices = (~is_excluded[0]).nonzero()[:, 0]
        if not len(indices):
            return inputs.create_background_assignment()
        result = self._match_priors(inputs.select_priors(indices), None)
        return result.scatter_priors(indices, inputs.shape[1], 0, self.unassigned_overlap)

    def _match_priors(self, inputs: AssignerInputs, is_excluded: Tensor | None) -> BatchAssignment:
        gt, kwargs = inputs.gt, self.get_formula_kwargs()
        pred_boxes, scores = inputs.get_predictions()
        background_cost = map_formula(_compute_background_cost, scores, **kwargs).sum(2)[:, None]
        prior_columns, pred_columns = map(pairwise.to_column_operand, (inputs.priors, pred_boxes))
        centres = self.get_centres(gt)
        max_k = min(getattr(self, self.max_k_option), inputs.shape[1])
        ranks = get_constant(range(1, max_k + 1), torch.float32, scores.device)
        box_count = gt.boxes.shape[1]
        best = selection.ColumnMax(gt)
        votes = background_cost.new_zeros(inputs.shape)
        for rows in pairwise.split_rows(gt.boxes, inputs.shape[1], has_image_columns=True):
            boxes, box_inds = to_row_operand(gt.boxes[:, rows]), to_row_scalars(gt.inds[:, rows])
            overlaps = self.compute_overlaps(pred_columns, boxes)
            pairwise.fill_columns(overlaps, is_excluded, _EXCLUDED_OVERLAP)
            regions = boxes if centres is None else to_row_operand(centres[:, rows])
            class_scores = gather_rows(scores.mT, gt.labels[:, rows])
            operands = prior_columns, boxes, regions, box_inds, class_scores, overlaps
            negative_costs = map_formula(
                _compute_negative_cost, *operands, background_cost, **kwargs
            )
            best.update_rows(rows, negative_costs)
            k = selection.select_top_k(overlaps, max_k)[0].sum(2, keepdim=True)
            top_values, candidates = selection.select_top_k(negative_costs, max_k)
            row_votes = map_formula(_compute_vote, top_values, ranks, k, box_inds, box_count)
            votes.scatter_add_(1, candidates.flatten(1), row_votes.flatten(1).to(votes.dtype))
        gt_inds = map_formula(_resolve_votes, votes, best.gt_inds, box_count).long()
        overlaps = self.compute_overlaps(Columns(pred_boxes), Columns(gt.gather_boxes(gt_inds)))
        max_votes = votes.amax(1, keepdim=True)
        overlaps = map_formula(_select_overlap, overlaps, votes, max_votes, self.unassigned_overlap)
        return BatchAssignment(gt_inds, overlaps.float())


class FusedSimOTAAssigner(_DynamicK):
    """mmdet's `SimOTAAssigner`, of YOLOX."""

    center_radius: Scheduled[float] = option(2.5, 'The centre radius, in strides.', above=0)
    candidate_topk: Scheduled[int] = option(10, 'The number of IoUs whose sum is k.', at_least=1)
    cls_weight: Scheduled[float] = option(1.0, 'The weight of the class cost.', at_least=0)

    unassigned_overlap = -1e5
    max_k_option = 'candidate_topk'

    def _is_in_centre_region(self, prior: Box, box: Box) -> Expr:
        x, y = pairwise.compute_centre(box)
        dx, dy = self.center_radius * prior[2], self.center_radius * prior[3]
        return compute_margin(prior[0], prior[1], (x - dx, y - dy, x + dx, y + dy)) > 0

    def is_candidate(self, prior: Box, box: Box, is_box_type: bool) -> Expr:
        return (compute_margin(prior[0], prior[1], box) > 0) | self._is_in_centre_region(prior, box)

    def compute_class_cost(self, score: Expr, iou: Expr | None) -> Expr:
        return -self.cls_weight * expr.maximum(expr.log(1 - score if iou is None else score), -100)

    def compute_position_cost(self, prior: Box, box: Box, centre: tuple) -> Expr:
        is_in_box = compute_margin(prior[0], prior[1], box) > 0
        return where(is_in_box & self._is_in_centre_region(prior, box), 0, 1e5)


class FusedDynamicSoftLabelAssigner(_DynamicK):
    """mmdet's `DynamicSoftLabelAssigner`, of RTMDet."""

    soft_center_radius: Scheduled[float] = option(3.0, 'The distance of cost 1, in strides.')
    topk: Scheduled[int] = option(13, 'The number of IoUs whose sum is k.', at_least=1)

    max_k_option = 'topk'

    def get_centres(self, gt: GroundTruthBatch) -> Tensor | None:
        return gt.mask_centres  # RTMDet-Ins converts its masks to tensors

    def is_candidate(self, prior: Box, box: Box, is_box_type: bool) -> Expr:
        margin = compute_margin(prior[0], prior[1], box)
        return margin >= 0 if is_box_type else margin > 0  # `HorizontalBoxes` include their edges

    def compute_class_cost(self, score: Expr, iou: Expr | None) -> Expr:
        target = 0 if iou is None else iou
        return (expr.softplus(score) - target * score) * (target - expr.sigmoid(score)) ** 2

    def compute_position_cost(self, prior: Box, box: Box, centre: tuple) -> Expr:
        distance = expr.sqrt((prior[0] - centre[0]) ** 2 + (prior[1] - centre[1]) ** 2) / prior[2]
        return expr.exp(expr.log(10) * (distance - self.soft_center_radius))
