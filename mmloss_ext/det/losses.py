"""The losses of `mmloss_ext.nn` with mmdet's conventions.

PAA selects the anchors with the lowest unreduced loss as its positives, and sets
`selects_anchors_by_loss`. In that call a loss must neither down-weight poor predictions nor update
its statistics, so it returns its value without reweighting.
"""

from typing import Any, Literal

import torch
from torch import Tensor

from .. import functional, nn
from ..core.class_targets import Targets
from ..core.options import option
from ..core.reduction import Divisor, Reduction
from ..framework_bases import DetBoxLoss, DetLoss
from ..integration.stock import WithStockBase, get_stock_class
from ..nn.classification import ClassificationLoss

_USE_MASK = option(False, "As in mmdet: weight holds each mask's class. A mask head sets it.")
_IOU_REWEIGHTING_OPTIONS = 'focal_gamma', 'focal_normalize', 'gamma', 'alpha', 'delta', 'momentum'


def _select_class_masks(pred: Tensor, labels: Tensor | None) -> Tensor:
    """Select from `(M, C, ...)` per-class masks the channel of each mask's label."""
    return pred[torch.arange(pred.shape[0], device=pred.device), labels]


class _DetClassificationLoss(DetLoss, ClassificationLoss):
    """Uses its head's divisor, and makes a RoI head predict with the activation of training."""

    use_mask: bool = _USE_MASK

    selects_anchors_by_loss = False
    mean_includes_ignored = False  # as in the loss of a semantic head
    avg_factor_counts_masks = False

    def dispatch_loss(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Divisor | None = None,
        reduction: str | None = None,
        **overrides: object,
    ) -> Tensor:
        is_selection = self.selects_anchors_by_loss and reduction == 'none'
        if is_selection and isinstance(self, (nn.ClsOhemLoss, nn.ClsGHMLoss)):
            names = self.OPTIONS.keys() & nn.ClsCrossEntropyLoss.OPTIONS
            options: dict = {name: getattr(self, name) for name in names} | {'reduction': 'none'}
            return functional.cls_cross_entropy(pred, target, weight, **options)
        if self.mean_includes_ignored and avg_factor is None and self.reduction == 'mean':
            avg_factor = target.numel()
        if self.avg_factor_counts_masks and avg_factor is not None:
            avg_factor = avg_factor * target[:1].numel()
        if self.use_mask:
            pred = _select_class_masks(pred, weight)
            weight = None
        return super().dispatch_loss(pred, target, weight, avg_factor, reduction, **overrides)

    def check(self) -> None:
        super().check()
        for name in 'class_weight', 'alpha':
            if self.use_mask and isinstance(value := getattr(self, name, None), tuple | Tensor):
                raise ValueError(f'use_mask=True requires a scalar {name}, got {value}. Pass one.')

    @property
    def custom_cls_channels(self) -> bool:
        return self.use_sigmoid

    def get_cls_channels(self, num_classes: int) -> int:
        """The head keeps its background column, so that checkpoint shapes are unchanged."""
        return num_classes + 1

    def get_activation(self, cls_score: Tensor) -> Tensor:
        return cls_score.sigmoid()


class ClsCrossEntropyLoss(_DetClassificationLoss, nn.ClsCrossEntropyLoss): ...


class ClsFocalLoss(_DetClassificationLoss, nn.ClsFocalLoss): ...


class ClsOhemLoss(_DetClassificationLoss, nn.ClsOhemLoss):
    _checks_background = False  # mmdet's heads put the background last, or set the option


class ClsGHMLoss(_DetClassificationLoss, nn.ClsGHMLoss):
    def compute_from_targets(self, pred: Tensor, targets: Targets, reduction: Reduction) -> Tensor:
        """PISA reads the losses of its detached positives, which must not update the bin counts."""
        is_read_only = reduction.kind == 'none' and not pred.requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_read_only):
            return super().compute_from_targets(pred, targets, reduction)


class _DetQualityLoss(WithStockBase, DetLoss):
    """DETR and DINO pass qualities only to an instance of mmdet's `QualityFocalLoss`."""

    @staticmethod
    def get_stock_base() -> type:
        base = get_stock_class('mmdet.models.losses.QualityFocalLoss') or torch.nn.Module
        return type(base.__name__, (base,), {'__init__': torch.nn.Module.__init__})


class ClsQualityFocalLoss(_DetQualityLoss, nn.ClsQualityFocalLoss): ...


class ClsVarifocalLoss(_DetQualityLoss, nn.ClsVarifocalLoss): ...


class ClsMALLoss(_DetQualityLoss, nn.ClsMALLoss): ...


class ClsGaussianFocalLoss(DetLoss, nn.ClsGaussianFocalLoss): ...


class BoxDistributionFocalLoss(DetLoss, nn.BoxDistributionFocalLoss): ...


class MaskDiceLoss(DetLoss, nn.MaskDiceLoss):
    use_sigmoid: Literal[True] = option(True, "Only True is supported, as in mmdet's DiceLoss.")
    use_mask: bool = _USE_MASK

    def compute_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None, reduction: Reduction
    ) -> Tensor:
        if self.use_mask:
            return super().compute_loss(_select_class_masks(pred, weight), target, None, reduction)
        return super().compute_loss(pred, target, weight, reduction)


class BoxCoordLoss(DetLoss, nn.BoxCoordLoss): ...


class BoxIoULoss(DetBoxLoss, nn.BoxIoULoss):
    selects_anchors_by_loss = False

    def dispatch_loss(
        self, pred: Tensor, target: Tensor, weight: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """`args` is (avg_factor, reduction)."""
        if not (self.selects_anchors_by_loss and args[1] == 'none'):
            return super().dispatch_loss(pred, target, weight, *args, **kwargs)
        names = self.OPTIONS.keys() - {*_IOU_REWEIGHTING_OPTIONS, 'assume_decoded'}
        options: dict = {name: getattr(self, name) for name in names} | {'reduction': 'none'}
        if self.kind == 'wiou':
            options['version'] = 1
        return functional.box_iou_loss(pred, target, weight, **options)


class EfficientIoULoss(BoxIoULoss, nn.EfficientIoULoss): ...


class FocalEIoULoss(BoxIoULoss, nn.FocalEIoULoss): ...


class AlphaIoULoss(BoxIoULoss, nn.AlphaIoULoss): ...


class BatchHardTripletLoss(DetLoss, nn.BatchHardTripletLoss): ...


class AMSoftmaxLoss(DetLoss, nn.AMSoftmaxLoss):
    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        if len(self.centres) != self.num_classes:
            raise RuntimeError(
                f'centres is sharded: this rank holds {len(self.centres)} of {self.num_classes} '
                'classes. To save all of them, call runner.save_checkpoint on every rank.'
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, *other_args = args
        key = f'{prefix}centres'
        if self.shard_slice is not None and len(state.get(key, ())) == self.num_classes:
            state = {**state, key: state[key][self.shard_slice]}
        super()._load_from_state_dict(state, prefix, *other_args, **kwargs)
