"""The base class of the assigners, and their pairwise matrices.

A pairwise matrix is `(images, boxes, priors)`: one row per ground-truth box, padding included, and
one column per prior.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...core.options import Options, Scheduled, option
from ...kernels import expr
from ...kernels.expr import Expr
from ...nn.box_iou import Box
from ...ops import Columns, get_backend, map_formula
from ..matching import BoxOverlaps, get_box_corners
from . import batch
from .batch import AssignerInputs, BatchAssignment
from .ground_truth import GroundTruthBatch, pack_ground_truth

if TYPE_CHECKING:
    from mmdet.models.task_modules import AssignResult
    from mmengine.structures import InstanceData

_MAX_MATRIX_SIZE = {'numba': 1 << 20, 'torch': 1 << 22, 'triton': 1 << 26}


def split_rows(
    boxes: Tensor, column_count: int, has_image_columns: bool = False
) -> Iterator[slice]:
    """Slices of the rows of `boxes` whose matrices are within `_MAX_MATRIX_SIZE`, or one row.

    `has_image_columns` is whether a column operand differs between images. `map_formula` copies
    such an operand for each row, so the bound is halved.
    """
    image_count = boxes.shape[:-2].numel()
    max_size = _MAX_MATRIX_SIZE[get_backend(boxes).NAME]
    if has_image_columns and image_count > 1:
        max_size //= 2
    step = max(max_size // max(image_count * column_count, 1), 1)
    return (slice(start, start + step) for start in range(0, boxes.shape[-2], step))


def to_row_operand(boxes: Tensor) -> Columns:
    """`map_formula` would copy a non-contiguous slice of rows for each column."""
    return Columns(boxes.contiguous().unsqueeze(-2))


def to_row_scalars(values: Tensor) -> Tensor:
    """`to_row_operand` for one value per box."""
    return values.contiguous().unsqueeze(-1)


def to_column_operand(values: Tensor) -> Columns:
    """On the CPU, makes each coordinate of `(..., priors, k)` contiguous, as every row reads it."""
    if not batch.is_launch_bound(values):
        values = values.mT.contiguous().mT
    return Columns(values.unsqueeze(-3))


def get_row_weight(gt: GroundTruthBatch, rows: slice) -> Tensor | None:
    """The `weight` of `map_formula` that sets the padding rows to 0. One image has no padding."""
    return to_row_scalars(gt.is_valid[:, rows]) if len(gt.counts) > 1 else None


def gather_class_scores(scores: Tensor, labels: Tensor) -> Tensor:
    """The matrix of each prior's score for the class of each box, from `(priors, classes)`."""
    return scores.detach().T[labels]


def fill_columns(matrix: Tensor, mask: Tensor | None, value: float) -> None:
    if mask is not None:
        matrix.masked_fill_(mask[:, None], value)


def compute_margin(x: Expr, y: Expr, box: Box) -> Expr:
    """The distance from a point to the nearest edge of `box`. It is negative outside the box."""
    return expr.minimum(expr.minimum(x - box[0], y - box[1]), expr.minimum(box[2] - x, box[3] - y))


def compute_centre(box: Box) -> tuple[Expr, Expr]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def multiply_rounded(a: Expr, b: Expr) -> Expr:
    """`a * b`, rounded as in mmdet: the `maximum` prevents contraction to a fused multiply-add."""
    return expr.maximum(a * b, -3e38)


def _compute_area(box: Box) -> Expr:
    return multiply_rounded(box[2] - box[0], box[3] - box[1])


def compute_intersection_and_union(a: Box, b: Box) -> tuple[Expr, Expr]:
    sides = (expr.minimum(a[k + 2], b[k + 2]) - expr.maximum(a[k], b[k]) for k in (0, 1))
    intersection = multiply_rounded(*(expr.maximum(side, 0) for side in sides))
    return intersection, _compute_area(a) + _compute_area(b) - intersection


def _compute_overlap(a: Box, b: Box, *, mode: str) -> Expr:
    """mmdet's `bbox_overlaps`. Mode 'iou' divides by the union, and 'iof' by the area of `a`."""
    intersection, union = compute_intersection_and_union(a, b)
    return intersection / expr.maximum(union if mode == 'iou' else _compute_area(a), 1e-6)


class Assigner(Options):
    """Base class of the fused assigners."""

    ignore_iof_thr: Scheduled[float] = option(
        -1, 'If positive, ignores a prior with a larger fraction of its area in an ignore region.'
    )
    iou_calculator: Any = option(None, "None for IoU, or dict(type='BoxOverlaps', kind=...).")

    def on_options_changed(self) -> None:
        options = dict(self.iou_calculator or {'type': 'BboxOverlaps2D'})
        options.pop('_scope_', None)
        name = str(options.pop('type', None)).rpartition('.')[2].strip("'>")
        if name != 'BoxOverlaps' and (name != 'BboxOverlaps2D' or options):
            raise ValueError(
                f'iou_calculator={self.iou_calculator!r} is not supported. Use '
                "type='BoxOverlaps', or type='BboxOverlaps2D' without options."
            )
        self._measure = BoxOverlaps(**options) if name == 'BoxOverlaps' else None

    @property
    def uses_predictions(self) -> bool:
        """Whether the assignment depends on `pred_boxes` and `scores`."""
        return True

    @torch.compiler.disable
    @torch.no_grad()
    def assign_batch(
        self,
        priors: Tensor,
        gt: GroundTruthBatch,
        valid_mask: Tensor | None = None,
        *,
        pred_boxes: Tensor | None = None,
        scores: Tensor | None = None,
        level_sizes: Sequence[int] = (),
        alpha: float = 1,
        beta: float = 6,
    ) -> BatchAssignment:
        """Assign the priors of all images. On a GPU, this does not synchronize.

        Args:
            priors: `(priors, 4)` if the images share them, or `(images, priors, 4)`.
            gt: The result of `pack_ground_truth`.
            valid_mask: `(images, priors)`. Each image is assigned as if it had only its valid
                priors. The others get a `gt_inds` of -1 and an unspecified overlap.
            pred_boxes: `(images, priors, 4)`, if `uses_predictions`.
            scores: `(images, priors, classes)`, if `uses_predictions`.
            level_sizes: For ATSS, the number of priors of each level, invalid ones included.
            alpha: For task alignment, the exponent of the score.
            beta: For task alignment, the exponent of the IoU.
        """
        priors = get_box_corners(priors)
        priors = priors[None] if priors.ndim == 2 else priors
        if self.uses_predictions and pred_boxes is not None and scores is not None:
            pred_boxes, scores = get_box_corners(pred_boxes), scores.detach()
        else:
            pred_boxes = scores = None
        inputs = AssignerInputs(priors, gt, pred_boxes, scores, level_sizes, alpha, beta)
        if not batch.is_launch_bound(priors):
            masks = [None] * len(gt.counts) if valid_mask is None else valid_mask
            results = [
                self._assign_unpadded(inputs.select_image(k), x) for k, x in enumerate(masks)
            ]
            return batch.concatenate_assignments(results)
        if valid_mask is None:
            return self._assign_priors(inputs)
        inputs.is_invalid = ~valid_mask
        result = self._assign_priors(inputs)
        result.gt_inds.masked_fill_(inputs.is_invalid, -1)
        return result

    def _assign_unpadded(
        self, inputs: AssignerInputs, valid_mask: Tensor | None
    ) -> BatchAssignment:
        """Assign one image. Its invalid priors are removed, so `topk` breaks ties as in mmdet."""
        if valid_mask is None or valid_mask.all():
            return self._assign_priors(inputs)
        indices = valid_mask.nonzero()[:, 0]
        result = self._assign_priors(inputs.select_priors(indices))
        return result.scatter_priors(indices, len(valid_mask), gt_ind=-1, overlap=0)

    def _assign_priors(self, inputs: AssignerInputs) -> BatchAssignment:
        """The algorithm. The caller overwrites the `gt_inds` of the priors in `is_invalid`."""
        raise NotImplementedError

    @torch.compiler.disable
    def _assign_instances(
        self,
        pred_instances: 'InstanceData',
        gt_instances: 'InstanceData',
        gt_instances_ignore: 'InstanceData | None',
        **kwargs: Any,
    ) -> 'AssignResult':
        """mmdet's `assign`, as a batch of one image. `kwargs` go to `assign_batch`."""
        from mmdet.models.task_modules import AssignResult

        gt = pack_ground_truth([gt_instances], [gt_instances_ignore])
        if self.uses_predictions and gt.counts[0]:
            kwargs['pred_boxes'] = get_box_corners(pred_instances.bboxes)[None]
            kwargs['scores'] = pred_instances.scores[None]
        gt_inds, overlaps, metrics = self.assign_batch(pred_instances.priors, gt, **kwargs)
        result = AssignResult(gt.counts[0], gt_inds[0], overlaps[0], gt.gather_labels(gt_inds)[0])
        if metrics is not None:
            result.assign_metrics = metrics[0]
        return result

    def compute_overlaps(
        self, priors: Columns, boxes: Columns, weight: Tensor | None = None
    ) -> Tensor:
        """`iou_calculator` of two operands that broadcast. It is 0 where `weight` is False."""
        if self._measure is None:
            return map_formula(_compute_overlap, priors, boxes, weight=weight, mode='iou')
        return self._measure.compute_similarity(priors, boxes, weight)

    def find_ignored_priors(
        self, priors: Tensor, gt: GroundTruthBatch, wrt_priors: bool = True
    ) -> Tensor | None:
        """The mask of `priors` above `ignore_iof_thr`. `wrt_priors` selects the divisor's area."""
        if self.ignore_iof_thr <= 0 or (boxes := gt.ignore_boxes) is None:
            return None
        columns = to_column_operand(priors)
        ignored = priors.new_zeros(len(boxes), priors.shape[1], dtype=torch.bool)
        for rows in split_rows(boxes, priors.shape[1], len(priors) > 1):
            operands = columns, to_row_operand(boxes[:, rows])
            operands = operands if wrt_priors else operands[::-1]
            fractions = map_formula(_compute_overlap, *operands, mode='iof')
            ignored |= fractions.amax(1) > self.ignore_iof_thr
        return ignored
