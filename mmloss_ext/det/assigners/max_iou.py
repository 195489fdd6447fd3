"""Assignment by IoU thresholds."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...core.options import Scheduled, option
from ...kernels.expr import Expr, where
from ...ops import map_formula
from . import pairwise, selection
from .batch import AssignerInputs, BatchAssignment

if TYPE_CHECKING:
    from mmdet.models.task_modules import AssignResult
    from mmengine.structures import InstanceData


def _mark_best_prior(iou: Expr, row_max: Expr, box_ind: Expr, min_iou: Expr) -> Expr:
    return where((iou == row_max) & (row_max >= min_iou), box_ind, 0)


def _apply_thresholds(
    iou: Expr,
    best_ind: Expr,
    low_quality_ind: Expr,
    has_boxes: Expr,
    low: Expr,
    high: Expr,
    pos_iou: Expr,
) -> Expr:
    gt_ind = where(iou >= pos_iou, best_ind, where((iou >= low) & (iou < high), 0, -1))
    return where(has_boxes != 0, where(low_quality_ind > 0, low_quality_ind, gt_ind), 0)


class FusedMaxIoUAssigner(pairwise.Assigner):
    """mmdet's `MaxIoUAssigner`."""

    pos_iou_thr: Scheduled[float] = option(0.5, 'The minimum best IoU of a positive prior.')
    neg_iou_thr: Scheduled[float | tuple[float, float]] = option(
        0.5, 'The upper bound, or the range, of the best IoU of a background prior.'
    )
    min_pos_iou: Scheduled[float] = option(0.0, 'The minimum IoU of a low-quality match.')
    match_low_quality: bool = option(True, 'Match each box to its best prior. The last box wins.')
    gt_max_assign_all: bool = option(True, 'Match all tied best priors, not only the first.')
    ignore_wrt_candidates: bool = option(True, "If False, IoF divides by the region's area.")

    @property
    def uses_predictions(self) -> bool:
        return False

    def assign(
        self,
        pred_instances: 'InstanceData',
        gt_instances: 'InstanceData',
        gt_instances_ignore: 'InstanceData | None' = None,
        **_: object,
    ) -> 'AssignResult':
        return self._assign_instances(pred_instances, gt_instances, gt_instances_ignore)

    def _assign_priors(self, inputs: AssignerInputs) -> BatchAssignment:
        if inputs.is_empty:
            return inputs.create_background_assignment()
        priors, gt = inputs.priors, inputs.gt
        has_boxes = gt.is_valid[:, :1]
        ignored = self.find_ignored_priors(priors, gt, self.ignore_wrt_candidates)
        if ignored is not None:
            ignored &= has_boxes
        columns = pairwise.to_column_operand(priors)
        best = selection.ColumnMax(gt)
        low_quality_inds = None
        for rows in pairwise.split_rows(gt.boxes, priors.shape[1], len(priors) > 1):
            # A padding row is 0 and follows the boxes, so it is never the first maximum.
            boxes = pairwise.to_row_operand(gt.boxes[:, rows])
            overlaps = self.compute_overlaps(columns, boxes, pairwise.get_row_weight(gt, rows))
            pairwise.fill_columns(overlaps, ignored, -1)
            pairwise.fill_columns(overlaps, inputs.is_invalid, -2)
            best.update_rows(rows, overlaps)
            if self.match_low_quality:
                inds = self._match_best_priors(overlaps, pairwise.to_row_scalars(gt.inds[:, rows]))
                if low_quality_inds is not None:
                    torch.maximum(inds, low_quality_inds, out=inds)
                low_quality_inds = inds
        threshold = self.neg_iou_thr
        low, high = threshold if isinstance(threshold, tuple) else (0, threshold)
        matches = best.gt_inds, 0.0 if low_quality_inds is None else low_quality_inds
        thresholds = low, high, self.pos_iou_thr
        gt_inds = map_formula(_apply_thresholds, best.values, *matches, has_boxes, *thresholds)
        return BatchAssignment(gt_inds.long(), best.values)

    def _match_best_priors(self, overlaps: Tensor, box_inds: Tensor) -> Tensor:
        """For each prior, the last of `box_inds` whose best prior it is, or 0."""
        if self.gt_max_assign_all:
            operands = overlaps, overlaps.amax(2, keepdim=True), box_inds, self.min_pos_iou
            return map_formula(_mark_best_prior, *operands).amax(1)
        row_max, prior_indices = overlaps.max(2)
        matches = box_inds[..., 0] * (row_max >= self.min_pos_iou)
        inds = matches.new_zeros(len(overlaps), overlaps.shape[2])
        return inds.scatter_reduce_(1, prior_indices, matches, 'amax')
