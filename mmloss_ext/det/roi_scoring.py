"""Computes the loss of each RoI. Only this module calls the private methods of RoI heads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial, reduce
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils._pytree import tree_map_only

from ..integration.stock import get_stock_class, inherits_method, is_stock_instance
from .head_specs import get_head_spec
from .roi_align import ScoringRoIAlign, extract_by_level

if TYPE_CHECKING:
    from mmdet.models import BaseRoIHead, BBoxHead
    from mmdet.models.task_modules import SamplingResult
    from mmengine import ConfigDict

    from .roi_batch import SampledRoIs


class RoILosses(NamedTuple):
    cls: Tensor
    box: Tensor  # 0 for background
    labels: Tensor  # `num_classes` for background
    logits: Tensor | None = None

    def select_rows(self, rows: slice) -> 'RoILosses':
        logits = None if self.logits is None else self.logits[rows]
        return RoILosses(self.cls[rows], self.box[rows], self.labels[rows], logits)


def _copy_for_scoring(module: 'BaseRoIHead') -> 'BaseRoIHead':
    """A copy of a RoI head or submodule, in eval mode, with shared parameters and own buffers."""
    from .replacements.components import get_patched_class

    if is_stock_instance(module, 'mmcv.ops.RoIAlign') and module.pool_mode == 'avg':
        return ScoringRoIAlign(module)
    clone: nn.Module = object.__new__(get_patched_class(type(module)))
    vars(clone).update(
        vars(module),
        training=False,
        _buffers={k: v if v is None else v.clone() for k, v in module._buffers.items()},
        _modules={k: v if v is None else _copy_for_scoring(v) for k, v in module._modules.items()},
    )
    # Activation checkpointing sets an instance attribute `forward` that would run the original.
    vars(clone).pop('forward', None)
    if is_stock_instance(module, 'mmdet.models.SeesawLoss'):
        vars(clone)['return_dict'] = True  # its two unreduced terms differ in length
    if is_stock_instance(module, 'mmdet.models.EQLV2Loss'):
        vars(clone)['use_distributed'] = False  # ranks score different numbers of images
    return clone


@contextmanager
def _disable_autocast_cache() -> Iterator[None]:
    """Weights cast without a gradient must not be cached: the training pass would reuse them."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _sum_per_roi(terms: list[Tensor], rois: 'SampledRoIs') -> Tensor:
    """Sums unreduced losses by RoI. Each covers all `rois` or only the positives."""
    sums = []
    for term in terms:
        rows = rois.pos_count if len(term) == rois.pos_count else rois.count
        term = term.float() if term.shape == (rows,) else term.float().reshape(rows, -1).sum(1)
        sums.append(term if rows == rois.count else rois.scatter_positives(term, 0))
    if not sums:
        return rois.pos_labels.new_zeros(rois.count, dtype=torch.float32)
    return reduce(torch.add, sums)


def _compute_losses(
    head: 'BBoxHead',
    candidates: 'Sequence[SamplingResult]',
    cfg: 'ConfigDict',
    logits: Tensor | None,
    deltas: Tensor | None,
    boxes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The class losses, box losses and labels of `candidates`, from one call of each loss."""
    from .replacements.heads.roi import bbox_head as stock
    from .roi_batch import SampledRoIs

    rois = SampledRoIs(candidates)
    labels = rois.scatter_positives(rois.pos_labels, head.num_classes)
    if stock.has_stock_loss(head):
        terms = stock.compute_unreduced_terms(head, rois, labels, logits, deltas, cfg.pos_weight)
    else:
        targets = head.get_targets(candidates, cfg)
        terms = head.loss(logits, deltas, boxes, *targets, reduction_override='none')
    terms = {name: x for name, x in terms.items() if 'loss' in name and x.ndim and x.numel()}
    cls_terms = [x for name, x in terms.items() if 'cls' in name and 'bbox' not in name]
    box_terms = [x for name, x in terms.items() if 'cls' not in name or 'bbox' in name]
    if not cls_terms and logits is not None:  # a loss that always reduces, such as EQLV2Loss
        cls_terms.append(cross_entropy(logits.float(), labels, reduction='none'))
    return _sum_per_roi(cls_terms, rois), _sum_per_roi(box_terms, rois), labels


class RoIScorer:
    """Runs one stage of a RoI head on a batch's RoIs, without gradients or side effects."""

    def __init__(self, roi_head: 'BaseRoIHead', sampler_name: str) -> None:
        if not hasattr(roi_head, '_bbox_forward'):
            raise ValueError(
                f'{sampler_name} needs a RoI head as context, got {type(roi_head).__name__}. '
                "In an RPN or a one-stage head, set sampler=dict(type='PseudoSampler') and "
                "loss_cls=dict(type='ClsOhemLoss', use_sigmoid=True)."
            )
        if sampler := get_head_spec(roi_head).required_sampler:
            raise ValueError(
                f'{type(roi_head).__name__} requires sampler type {sampler}, got {sampler_name}. '
                f'Keep {sampler}, and use ClsFocalLoss to upweight hard examples.'
            )
        self.roi_head = roi_head
        # SCNet never updates `current_stage` after it has built its samplers, so it is read here.
        self.stage: int | None = getattr(roi_head, 'current_stage', None)

    def _select_stage(self, value: 'BBoxHead | ConfigDict') -> 'BBoxHead | ConfigDict':
        return value if self.stage is None else value[self.stage]

    @property
    def bbox_head(self) -> 'BBoxHead':
        return self._select_stage(self.roi_head.bbox_head)

    def _run_head(self, head: 'BaseRoIHead', feats: Sequence[Tensor], rois: Tensor) -> dict:
        if self.stage is None:
            return head._bbox_forward(feats, rois)
        kwargs = {}  # HTC and SCNet do not pass these features to their samplers
        if getattr(head, 'with_semantic', False):
            kwargs['semantic_feat'] = head.semantic_head(feats)[1]
        if getattr(head, 'with_glbctx', False):
            kwargs['glbctx_feat'] = head.glbctx_head(feats)[1]
        return head._bbox_forward(self.stage, feats, rois, **kwargs)

    def compute_max_scores(self, logits: Tensor) -> Tensor:
        """The highest foreground score that the head would predict for each RoI."""
        head = self.bbox_head
        is_custom = getattr(head, 'custom_cls_channels', False)
        scores = head.loss_cls.get_activation(logits) if is_custom else logits.softmax(1)
        return scores[:, : head.num_classes].amax(1)

    def compute_levels(self, boxes: Tensor, feats: Sequence[Tensor]) -> Tensor | None:
        """The float32 pyramid level of `(..., 4)` boxes. None for a custom RoI extractor."""
        extractor = self._select_stage(self.roi_head.bbox_roi_extractor)
        stock_class = get_stock_class('mmdet.models.SingleRoIExtractor')
        if not (stock_class and inherits_method(extractor, stock_class, 'forward')):
            return None
        if (level_count := len(feats[: extractor.num_inputs])) == 1:
            return None
        rois = pad(boxes.flatten(0, -2), (1, 0)).type_as(feats[0])
        return extractor.map_roi_levels(rois, level_count).view(boxes.shape[:-1]).float()

    @torch.no_grad()
    def __call__(
        self,
        candidates: 'Sequence[SamplingResult]',
        feats: Sequence[Tensor],
        levels: np.ndarray | None = None,
    ) -> RoILosses:
        """The losses of the RoIs in `candidates`: image after image, foreground first.

        With the `levels` of those RoIs, the RoI extractor does not synchronize.
        """
        from .replacements.heads.roi.bbox_head import has_row_wise_losses
        from .roi_batch import create_rois

        head = _copy_for_scoring(self.roi_head)
        bbox_head, cfg = self._select_stage(head.bbox_head), self._select_stage(head.train_cfg)
        rois = create_rois([(x.pos_priors, x.neg_priors) for x in candidates])
        if levels is not None:
            extractor = self._select_stage(head.bbox_roi_extractor)
            forward = partial(extract_by_level, copy(extractor), rois, levels)
            vars(extractor)['forward'] = forward
        with _disable_autocast_cache():
            output = self._run_head(head, feats, rois)
            logits = output['cls_score']
            tensors = logits, output['bbox_pred'], rois
            if has_row_wise_losses(self.bbox_head):
                return RoILosses(*_compute_losses(bbox_head, candidates, cfg, *tensors), logits)
            losses, stop = [], 0
            for result in candidates:  # each image's losses start from the same running state
                rows = slice(stop, stop := stop + len(result.pos_inds) + len(result.neg_inds))
                if rows.stop > rows.start:
                    inputs = tree_map_only(Tensor, itemgetter(rows), tensors)  # SABL has tuples
                    bbox_head = _copy_for_scoring(self.bbox_head)
                    losses.append(_compute_losses(bbox_head, [result], cfg, *inputs))
        cls_loss, box_loss, labels = map(torch.cat, zip(*losses, strict=True))
        return RoILosses(cls_loss, box_loss, labels, logits)
