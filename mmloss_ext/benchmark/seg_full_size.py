"""Losses on full-resolution logits, against plain torch, MONAI and segmentation_models.pytorch."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import nn
from .measure import FUSED, Step, make_backward_step, make_case

_SHAPES = (
    *((images, channels, 256, 256) for images, channels in ((8, 1), (4, 4), (2, 19))),
    *((images, channels, 64, 64, 64) for images, channels in ((2, 1), (2, 4), (1, 19))),
)


def _make_inputs(shape: tuple, kind: str) -> tuple[Tensor, Tensor]:
    """Blobs, and noisy logits that are mostly correct."""
    torch.manual_seed(0)
    coarse = torch.randn(*shape[:2], *(size // 16 for size in shape[2:]))
    field = F.interpolate(coarse, shape[2:], mode='bilinear' if len(shape) == 4 else 'trilinear')
    logits = 6 * (field - 0.4) + torch.randn(shape)
    if kind == 'soft':
        return logits, (4 * field).softmax(1) if shape[1] > 1 else (4 * field).sigmoid()
    if kind == 'masks' or shape[1] == 1:
        return logits, (field > 0.4).float() if kind == 'masks' else (field[:, 0] > 0.4).long()
    return logits, field.argmax(1)


def _to_dense(logits: Tensor, target: Tensor) -> Tensor:
    if target.ndim == logits.ndim:
        return target
    if logits.shape[1] == 1:
        return target[:, None].float()
    return torch.zeros_like(logits).scatter_(1, target[:, None], 1)


def _apply_activation(logits: Tensor, sigmoid: bool) -> Tensor:
    return logits.sigmoid() if sigmoid else logits.softmax(1)


def _compute_ce(logits: Tensor, target: Tensor, sigmoid: bool, reduction: str = 'mean') -> Tensor:
    if sigmoid:
        target = _to_dense(logits, target)
        return F.binary_cross_entropy_with_logits(logits, target, reduction=reduction)
    return F.cross_entropy(logits, target, reduction=reduction)


def _compute_focal(logits: Tensor, target: Tensor, sigmoid: bool) -> Tensor:
    nll = _compute_ce(logits, target, sigmoid, 'none')
    return ((1 - (-nll).exp()) ** 2 * nll).mean()


def _compute_ohem(logits: Tensor, target: Tensor, sigmoid: bool) -> Tensor:
    nll = _compute_ce(logits, target, sigmoid, 'none')
    hardness, nll = (x.flatten() for x in ((nll.amax(1), nll.mean(1)) if sigmoid else (nll, nll)))
    threshold = hardness.detach().kthvalue(len(nll) * 15 // 16).values.clamp(max=0.357)
    return nll[hardness > threshold].mean()


def _compute_dice(logits: Tensor, target: Tensor, sigmoid: bool) -> Tensor:
    p, y = _apply_activation(logits, sigmoid), _to_dense(logits, target)
    axes = 0, *range(2, logits.ndim)
    return 1 - ((2 * (p * y).sum(axes) + 1) / (p.sum(axes) + y.sum(axes) + 1)).mean()


def _compute_monai_loss(name: str, logits: Tensor, target: Tensor, sigmoid: bool) -> Tensor:
    monai = import_module('monai.losses')
    if name == 'SoftclDiceLoss':  # it always drops channel 0
        masks = (_to_dense(logits, target), _apply_activation(logits, sigmoid))
        return monai.SoftclDiceLoss()(*(x.flatten(0, 1)[None] for x in masks) if sigmoid else masks)
    if name == 'boundary':  # on MONAI's distance transform, as it has no such loss
        edt = import_module('monai.transforms').distance_transform_edt
        signed = torch.stack([edt(1 - x) - (edt(x) - 1) * x for x in _to_dense(logits, target)])
        return (_apply_activation(logits, sigmoid) * signed).mean()
    options = {'sigmoid': sigmoid, 'softmax': not sigmoid}
    if name == 'FocalLoss':
        options = {'use_softmax': not sigmoid}
    elif name == 'HausdorffDTLoss':
        options['include_background'] = True
    return getattr(monai, name)(**options)(logits, _to_dense(logits, target))


def _compute_smp_loss(name: str, logits: Tensor, target: Tensor, sigmoid: bool) -> Tensor:
    mode = 'binary' if logits.shape[1] == 1 else 'multilabel' if sigmoid else 'multiclass'
    loss = getattr(import_module('segmentation_models_pytorch.losses'), name)(mode)
    return loss(logits, target)


def _find_baselines(torch_loss: Callable | None = None, monai: str = '', smp: str = '') -> dict:
    baselines = {'plain torch': torch_loss} if torch_loss else {}
    if monai and find_spec('monai'):
        baselines['MONAI'] = partial(_compute_monai_loss, monai)
    if smp and find_spec('segmentation_models_pytorch'):
        baselines['smp'] = partial(_compute_smp_loss, smp)
    return baselines


# The fused loss, the target kinds (class indices, overlapping masks or soft), and the baselines.
_INDICES, _MASKS = ['indices'], ['masks']
_HARD, _ALL = ['indices', 'masks'], ['indices', 'masks', 'soft']
_GENERALISED_DICE = partial(nn.SoftDiceLoss, generalised=True)
_FOCAL_TVERSKY = partial(nn.SoftDiceLoss, kind='tversky', power=0.75)
_LOSSES: dict[str, tuple[Callable, list[str], dict]] = {
    'CE': (nn.PixelCrossEntropyLoss, _ALL, _find_baselines(_compute_ce)),
    'focal': (nn.PixelFocalLoss, _HARD, _find_baselines(_compute_focal, 'FocalLoss', 'FocalLoss')),
    'OHEM': (nn.OhemCELoss, _HARD, _find_baselines(_compute_ohem)),
    'Dice': (nn.SoftDiceLoss, _ALL, _find_baselines(_compute_dice, 'DiceLoss', 'DiceLoss')),
    'generalised Dice': (_GENERALISED_DICE, _INDICES, _find_baselines(monai='GeneralizedDiceLoss')),
    'focal Tversky': (_FOCAL_TVERSKY, _MASKS, _find_baselines(None, 'TverskyLoss', 'TverskyLoss')),
    'boundary': (nn.BoundaryDistanceLoss, _INDICES, _find_baselines(monai='boundary')),
    'Hausdorff': (nn.HausdorffDTLoss, _INDICES, _find_baselines(monai='HausdorffDTLoss')),
    'clDice': (nn.CentrelineDiceLoss, _INDICES, _find_baselines(monai='SoftclDiceLoss')),
}


def _build_steps(device: torch.device, loss: str, kind: str, shape: tuple) -> dict[str, Step]:
    loss_class, _, baselines = _LOSSES[loss]
    sigmoid = kind == 'masks' or shape[1] == 1
    logits, target = (x.to(device) for x in _make_inputs(shape, kind))
    losses = {FUSED: loss_class(use_sigmoid=sigmoid)}
    losses |= {name: partial(baseline, sigmoid=sigmoid) for name, baseline in baselines.items()}
    logits.requires_grad_()
    return {name: make_backward_step(x, logits, target) for name, x in losses.items()}


_NAME = 'full size: {loss}, {kind}, '
CASES = [
    make_case(_NAME + 'x'.join(map(str, shape)), _build_steps, loss=loss, kind=kind, shape=shape)
    for loss, (_, kinds, _) in _LOSSES.items()
    for kind in kinds
    for shape in _SHAPES
]
