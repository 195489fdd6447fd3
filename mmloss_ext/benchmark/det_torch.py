"""Detection benchmarks that need only torch. mmdet and torchvision are optional baselines."""

from collections.abc import Callable
from pkgutil import resolve_name

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import box_coord_loss, box_iou_loss, cls_focal_loss, cls_ghm_loss
from .det_inputs import make_anchor_inputs, make_box_pairs
from .measure import FUSED, Case, Step, make_backward_step, make_case, make_torch_steps


def make_stock_steps(name: str, pred: Tensor, *args: object, **options: object) -> dict[str, Step]:
    """Return the step of mmdet's loss class `name`, if mmdet is installed."""
    loss_class = _import_optional(f'mmdet.models.losses:{name}')
    if loss_class is None:
        return {}
    return {f'mmdet {name}': make_backward_step(loss_class(**options).to(pred.device), pred, *args)}


def _import_optional(path: str) -> Callable | None:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def compute_torch_focal(logits: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    """The computation of mmdet's focal loss on a device without an mmcv kernel."""
    one_hot = F.one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits.dtype)
    error = (logits.sigmoid() - one_hot).abs()
    losses = F.binary_cross_entropy_with_logits(logits, one_hot, reduction='none')
    return (losses * (0.75 - 0.5 * one_hot) * error.square() * weight[:, None]).mean()


def _compute_area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(1)
    return width * height


def compute_torch_giou(pred: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    (low, high), (gt_low, gt_high) = pred.split(2, 1), target.split(2, 1)
    intersection = _compute_area(low.maximum(gt_low), high.minimum(gt_high))
    union = _compute_area(low, high) + _compute_area(gt_low, gt_high) - intersection
    hull = _compute_area(low.minimum(gt_low), high.maximum(gt_high))
    return ((2 - intersection / union - union / hull) * weight.mean(1)).mean()


def _build_focal_steps(device: torch.device, rows: int, classes: int) -> dict[str, Step]:
    logits, labels, _ = inputs = make_anchor_inputs(device, rows, classes)
    steps = {
        FUSED: make_backward_step(cls_focal_loss, *inputs),
        **make_torch_steps(compute_torch_focal, *inputs),
        **make_stock_steps('FocalLoss', *inputs),
    }
    if focal := _import_optional('torchvision.ops:sigmoid_focal_loss'):
        one_hot = (labels[:, None] == torch.arange(classes, device=device)).float()
        step = make_backward_step(focal, logits, one_hot, reduction='mean')
        steps['torchvision, one-hot given'] = step
    return steps


def _build_ghm_steps(device: torch.device, rows: int, classes: int, bins: int) -> dict[str, Step]:
    inputs = make_anchor_inputs(device, rows, classes)
    fused = make_backward_step(cls_ghm_loss, *inputs, bins=bins)
    return {FUSED: fused, **make_stock_steps('GHMC', *inputs, bins=bins)}


def _build_ghm_box_steps(device: torch.device) -> dict[str, Step]:
    pred, target, weight = make_box_pairs(device, 200_000, weighted=200)
    inputs = (pred.detach() / 400).requires_grad_(), target / 400, weight
    fused = make_backward_step(box_coord_loss, *inputs, kind='ghm')
    return {FUSED: fused, **make_stock_steps('GHMR', *inputs)}


# mmdet's class with its options, and torchvision's function.
IOU_BASELINES: dict[str, tuple[str, dict, str | None]] = {
    'iou': ('IoULoss', dict(mode='linear'), None),
    'giou': ('GIoULoss', {}, 'generalized_box_iou_loss'),
    'diou': ('DIoULoss', {}, 'distance_box_iou_loss'),
    'ciou': ('CIoULoss', {}, 'complete_box_iou_loss'),
    'siou': ('SIoULoss', dict(neg_gamma=True), None),
}


def build_iou_steps(device: torch.device, kind: str, rows: int, weighted: int) -> dict[str, Step]:
    pred, target, weight = inputs = make_box_pairs(device, rows, weighted)
    stock_name, stock_options, function_name = IOU_BASELINES[kind]
    steps = {FUSED: make_backward_step(box_iou_loss, *inputs, kind=kind)}
    steps |= make_stock_steps(stock_name, *inputs, **stock_options)
    if kind == 'giou':
        steps |= make_torch_steps(compute_torch_giou, *inputs)
    if function_name and (loss := _import_optional(f'torchvision.ops:{function_name}')):
        mask = weight.mean(1)
        steps['torchvision'] = make_backward_step(lambda x: (loss(x, target) * mask).mean(), pred)
    return steps


# floor_bytes: each float32 input is read forward and backward, and the gradient is written.
_GHM_NAME, _BOX_NAME = 'ghm, {rows} x {classes}, {bins} bins', '{kind}, {weighted} of {rows} rows'
CASES = [
    make_case('focal, {rows} x {classes}', _build_focal_steps, 12 * n * c, rows=n, classes=c)
    for n, c in ((200_000, 80), (130_000, 37), (50_000, 3))
]
CASES += [
    make_case(_GHM_NAME, _build_ghm_steps, 12 * n * c, rows=n, classes=c, bins=bins)
    for n, c, bins in ((200_000, 80, 30), (50_000, 20, 10))
]
CASES.append(Case('ghm box, 200 of 200000 rows', _build_ghm_box_steps, floor_bytes=48 * 200_000))
CASES += [
    make_case(_BOX_NAME, build_iou_steps, 48 * n + 64 * k, kind=kind, rows=n, weighted=k)
    for kind in IOU_BASELINES
    for n, k in ((256, 256), (100_000, 100_000), (200_000, 200))
]
