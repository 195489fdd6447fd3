"""Segmentation benchmarks that need only torch: the fused OHEM against the stock computation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.pixel_batch import PixelBatch
from ..core.reduction import Reduction
from ..nn import OhemCELoss
from .measure import FUSED, Step, make_backward_step, make_case, make_torch_steps
from .seg_inputs import IGNORE_INDEX, Shape

THRESH, MIN_KEPT = 0.7, 100_000
_OHEM = OhemCELoss(thresh=THRESH, min_kept=MIN_KEPT, divisor='all')


def compute_stock_ohem(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The steps of mmseg's head with OHEMPixelSampler: resize, softmax, sort, loss and top-k."""
    scores = F.interpolate(logits, labels.shape[1:], mode='bilinear')
    valid = labels != IGNORE_INDEX
    with torch.no_grad():
        gt_scores = scores.softmax(1).gather(1, (labels * valid)[:, None])[:, 0]
        sorted_scores = gt_scores[valid].sort().values
        rank = min(MIN_KEPT * len(labels), len(sorted_scores) - 1)
        threshold = sorted_scores[rank].clamp(min=THRESH)
        is_correct = scores.topk(1, dim=1).indices[:, 0] == labels
    losses = F.cross_entropy(scores, labels, ignore_index=IGNORE_INDEX, reduction='none')
    return (losses * (gt_scores < threshold)).mean(), 100 * is_correct[valid].float().mean()


def compute_fused_ohem(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    pixels = PixelBatch(logits, labels)
    return _OHEM.forward_batch(pixels, Reduction()), pixels.compute_accuracy()


def _build_steps(device: torch.device, shape: Shape) -> dict[str, Step]:
    inputs = shape.make_inputs(device)
    fused = make_backward_step(compute_fused_ohem, *inputs)
    return {FUSED: fused, **make_torch_steps(compute_stock_ohem, *inputs)}


SHAPES = (
    Shape(8, 19, (128, 256), (1024, 2048)),
    Shape(2, 19, (64, 128), (512, 1024)),
    Shape(4, 150, (128, 128), (512, 512)),
)
CASES = [make_case('OHEM function {shape}', _build_steps, x.floor_bytes, shape=x) for x in SHAPES]
