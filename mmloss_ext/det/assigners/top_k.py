"""Assignment in which each box selects a fixed number of candidate priors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...core.options import Scheduled, option
from ...kernels.expr import Expr, sqrt, where
from ...nn.box_iou import Box
from ...ops import Columns, map_formula
from . import pairwise, selection
from .batch import AssignerInputs, BatchAssignment
from .ground_truth import gather_rows
from .pairwise import compute_centre, multiply_rounded, to_row_operand
from .selection import UNASSIGNED_OVERLAP

if TYPE_CHECKING:
    from mmdet.models.task_modules import AssignResult
    from mmengine.structures import InstanceData


def _concatenate_rows(chunks: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    return chunks[0] if len(chunks) == 1 else [torch.cat(x, 1) for x in zip(*chunks, strict=True)]


def _select_overlap(is_match: Expr, iou: Expr, prior: Box, box: Box) -> Expr:
    """The overlap for `resolve_matches`. A padding box is empty, so it contains no centre."""
    has_centre_inside = pairwise.compute_margin(*compute_centre(prior), box) > 0.01
    return where(is_match & has_centre_inside, iou, UNASSIGNED_OVERLAP)


def _compute_negative_distance(prior: Box, box: Box) -> Expr:
    """The square root does not change the order, but its rounding decides which distances tie."""
    dx, dy = (a - b for a, b in zip(compute_centre(prior), compute_centre(box), strict=True))
    return -sqrt(multiply_rounded(dx, dx) + multiply_rounded(dy, dy))


def _fill_with_mean(iou: Expr, is_candidate: Expr, total: Expr, count: Expr) -> Expr:
    return where(is_candidate != 0, iou, total / count)


def _apply_adaptive_threshold(
    iou: Expr,
    is_candidate: Expr,
    total: Expr,
    count: Expr,
    std: Expr,
    padded_count: Expr,
    prior: Box,
    box: Box,
) -> Expr:
    """`std` is over `padded_count` values, of which all but `count` are the mean."""
    threshold = total / count + multiply_rounded(std, sqrt((padded_count - 1) / (count - 1)))
    return _select_overlap((is_candidate != 0) & (iou >= threshold), iou, prior, box)


def _compute_alignment(score: Expr, iou: Expr, *, alpha: float, beta: float) -> Expr:
    return score**alpha * iou**beta


def _select_aligned_overlap(metric: Expr, iou: Expr, prior: Box, box: Box) -> Expr:
    return _select_overlap(metric > 0, iou, prior, box)


def _select_assigned_metric(metric: Expr, gt_ind: Expr, box_ind: Expr) -> Expr:
    return where((gt_ind == box_ind) & (gt_ind > 0), metric, 0)


class FusedATSSAssigner(pairwise.Assigner):
    """mmdet's `ATSSAssigner`. It computes the overlaps of the candidates only."""

    topk: Scheduled[int] = option(9, 'The number of candidates per box and level.', at_least=1)
    alpha: Scheduled[float | None] = option(
        None, "As in DDOD: rank by score^(1 - alpha) times the prediction's IoU^alpha.", at_least=0
    )

    @property
    def uses_predictions(self) -> bool:
        return self.alpha is not None

    def assign(
        self,
        pred_instances: 'InstanceData',
        num_level_priors: Sequence[int],
        gt_instances: 'InstanceData',
        gt_instances_ignore: 'InstanceData | None' = None,
    ) -> 'AssignResult':
        instances = pred_instances, gt_instances, gt_instances_ignore
        return self._assign_instances(*instances, level_sizes=list(map(int, num_level_priors)))

    def _assign_priors(self, inputs: AssignerInputs) -> BatchAssignment:
        if inputs.is_empty:
            return inputs.create_background_assignment()
        ignored = self.find_ignored_priors(inputs.priors, inputs.gt)
        negative_distances, candidates = self._find_nearest_priors(inputs, ignored)
        is_candidate = negative_distances != -torch.inf
        geometry = Columns(gather_rows(inputs.priors, candidates)), to_row_operand(inputs.gt.boxes)
        if self.alpha is None:
            overlaps = self.compute_overlaps(*geometry, weight=is_candidate)
        else:
            overlaps = self._score_predictions(inputs, candidates, self.alpha)
            overlaps.masked_fill_(~is_candidate, 0)
        counts = is_candidate.sum(2, keepdim=True)
        operands = overlaps, is_candidate, overlaps.sum(2, keepdim=True), counts
        std = map_formula(_fill_with_mean, *operands).std(2, keepdim=True)
        overlaps = map_formula(
            _apply_adaptive_threshold, *operands, std, candidates.shape[2], *geometry
        )
        result = selection.resolve_matches(inputs, candidates, overlaps)
        if ignored is not None:  # on a level with few other priors, an ignored one can be positive
            ignored &= inputs.gt.is_valid[:, :1]
            result.gt_inds.masked_fill_(ignored & (result.gt_inds == 0), -1)
        return result

    def _find_nearest_priors(
        self, inputs: AssignerInputs, ignored: Tensor | None
    ) -> Sequence[Tensor]:
        """The negative distances and the indices of each box's candidates. -inf is padding."""
        priors, boxes, level_sizes = inputs.priors, inputs.gt.boxes, inputs.level_sizes
        if sum(level_sizes) != priors.shape[1]:
            raise ValueError(
                f'level_sizes must sum to the prior count {priors.shape[1]}, got {level_sizes}.'
            )
        columns = pairwise.to_column_operand(priors)
        column_count = selection.count_level_columns(priors, level_sizes)
        chunks = []
        for rows in pairwise.split_rows(boxes, column_count, len(priors) > 1):
            matrix = map_formula(
                _compute_negative_distance, columns, to_row_operand(boxes[:, rows])
            )
            pairwise.fill_columns(matrix, ignored, -1e8)
            pairwise.fill_columns(matrix, inputs.is_invalid, -torch.inf)
            chunks.append(selection.select_top_k_per_level(matrix, level_sizes, self.topk))
        return _concatenate_rows(chunks)

    def _score_predictions(
        self, inputs: AssignerInputs, candidates: Tensor, alpha: float
    ) -> Tensor:
        pred_boxes, scores = inputs.get_predictions()
        boxes = Columns(gather_rows(pred_boxes, candidates)), to_row_operand(inputs.gt.boxes)
        overlaps = self.compute_overlaps(*boxes)
        image_indices = torch.arange(len(scores), device=scores.device)[:, None, None]
        logits = scores[image_indices, candidates, inputs.gt.labels[..., None]]
        return logits.to(overlaps).sigmoid() ** (1 - alpha) * overlaps**alpha


class FusedTaskAlignedAssigner(pairwise.Assigner):
    """mmdet's `TaskAlignedAssigner`, of TOOD. It ranks the priors by score^alpha IoU^beta."""

    topk: Scheduled[int] = option(13, 'The number of candidates per box.', at_least=1)

    def assign(
        self,
        pred_instances: 'InstanceData',
        gt_instances: 'InstanceData',
        gt_instances_ignore: 'InstanceData | None' = None,
        alpha: float = 1,
        beta: float = 6,
    ) -> 'AssignResult':
        instances = pred_instances, gt_instances, gt_instances_ignore
        return self._assign_instances(*instances, alpha=alpha, beta=beta)

    def _assign_priors(self, inputs: AssignerInputs) -> BatchAssignment:
        ignored = self.find_ignored_priors(inputs.priors, inputs.gt)
        if inputs.is_empty:
            gt_inds, overlaps, _ = inputs.create_background_assignment()
            result = BatchAssignment(gt_inds, overlaps, torch.zeros_like(overlaps))
        else:
            result = self._match_priors(inputs, *self._find_aligned_priors(inputs, ignored))
        if ignored is not None:
            result.gt_inds.masked_fill_(ignored, -1)
        return result

    def _find_aligned_priors(
        self, inputs: AssignerInputs, ignored: Tensor | None
    ) -> Sequence[Tensor]:
        """The metrics, the indices and the overlaps of each box's candidates."""
        gt = inputs.gt
        pred_boxes, scores = inputs.get_predictions()
        columns = pairwise.to_column_operand(pred_boxes)
        chunks = []
        for rows in pairwise.split_rows(gt.boxes, inputs.shape[1], has_image_columns=True):
            overlaps = self.compute_overlaps(columns, to_row_operand(gt.boxes[:, rows]))
            operands = gather_rows(scores.mT, gt.labels[:, rows]), overlaps
            matrix = map_formula(
                _compute_alignment, *operands, alpha=inputs.alpha, beta=inputs.beta
            )
            pairwise.fill_columns(matrix, ignored, 0)
            pairwise.fill_columns(matrix, inputs.is_invalid, 0)
            metrics, candidates = selection.select_top_k(matrix, self.topk, match_ties=True)
            chunks.append((metrics, candidates, overlaps.gather(2, candidates)))
        return _concatenate_rows(chunks)

    def _match_priors(
        self, inputs: AssignerInputs, metrics: Tensor, candidates: Tensor, overlaps: Tensor
    ) -> BatchAssignment:
        gt, indices = inputs.gt, candidates.flatten(1)
        geometry = Columns(gather_rows(inputs.priors, candidates)), to_row_operand(gt.boxes)
        overlaps = map_formula(_select_aligned_overlap, metrics, overlaps, *geometry)
        result = selection.resolve_matches(inputs, candidates, overlaps)
        gt_inds = result.gt_inds.gather(1, indices).view_as(candidates)
        metrics = map_formula(_select_assigned_metric, metrics, gt_inds, gt.inds[..., None])
        assign_metrics = metrics.new_zeros(inputs.shape)
        assign_metrics.scatter_reduce_(1, indices, metrics.flatten(1), 'amax')
        return result._replace(assign_metrics=assign_metrics)
