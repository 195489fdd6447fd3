"""Non-maximum suppression by Distance-IoU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.box_geometry import BoxPair
from ..core.checks import check_choice, check_number
from ..kernels.expr import Expr
from ..ops.formula import Columns, map_formula

_BLOCK_SIZE = 512  # boxes per iteration, which bounds the memory


def _compute_diou(first: Sequence[Expr], second: Sequence[Expr], *, beta: float) -> Expr:
    pair = BoxPair(first, second)
    return pair.iou() - pair.relative_distance2**beta


@torch.no_grad()
def _select_greedily(boxes: Tensor, threshold: float, beta: float, limit: int) -> Tensor:
    """The indices that greedy NMS keeps. `boxes` are sorted by descending score."""

    def is_suppressed(first: Tensor, second: Tensor) -> Tensor:
        pairs = Columns(boxes[first, None]), Columns(boxes[None, second])
        return map_formula(_compute_diou, *pairs, beta=beta) > threshold

    kept = torch.zeros(0, dtype=torch.long, device=boxes.device)
    for block in torch.arange(len(boxes), device=boxes.device).split(_BLOCK_SIZE):
        if len(kept) >= limit:
            break
        block = block[~is_suppressed(kept, block).any(0)]
        conflicts = is_suppressed(block, block).triu_(1)
        # Only a kept box suppresses others. Each iteration fixes at least one box, usually all.
        is_kept = torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(is_kept, updated := ~conflicts[is_kept].any(0)):
            is_kept = updated
        kept = torch.cat([kept, block[is_kept]])
    return kept[:limit]


@torch.compiler.disable
def diou_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.5,
    beta: float = 1.0,
    score_threshold: float = 0,
    max_num: int = -1,
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    """Greedy NMS that keeps overlapping boxes whose centres are far apart (Zheng et al. 2020).

    A kept box suppresses one of lower score if `IoU - (distance^2 / diagonal^2)^beta` is above
    `iou_threshold`. The other arguments and the results are those of `mmcv.ops.nms`.

    Returns:
        The kept boxes with their scores, (K, 5) by descending score, and their indices.
    """
    check_number('iou_threshold', iou_threshold, 0, 1)
    check_number('beta', beta, exclusive_low=True)
    check_choice('offset', offset, (0, 1))
    if scores.ndim != 1 or boxes.shape != (len(scores), 4):
        raise ValueError(
            f'boxes must be (N, 4) and scores (N,), got {tuple(boxes.shape)} and '
            f'{tuple(scores.shape)}.'
        )
    order = scores.argsort(descending=True, stable=True)
    if score_threshold > 0:
        order = order[scores[order] > score_threshold]
    limit = max_num if max_num > 0 else len(order)
    ranked = boxes[order]
    ranked[:, 2:] += offset  # with 1, a box includes its last row and column of pixels
    keep = order[_select_greedily(ranked, iou_threshold, beta, limit)]
    return torch.cat([boxes[keep], scores[keep, None]], 1), keep
