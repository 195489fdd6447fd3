"""The replacement of RTMDet-Ins: RTMDet's batched losses, and a chunked mask loss."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models.dense_heads.rtmdet_ins_head import RTMDetInsHead as StockHead
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.mask import BaseInstanceMasks
from mmdet.utils import reduce_mean
from mmengine.structures import InstanceData
from torch import Tensor

from .....integration.specification import UnsupportedError
from .....nn import MaskDiceLoss
from ....assigners.ground_truth import upload
from ..dense import RTMDetHead
from ..dense.base import Levels, find_unsupported_reason, resolve_or_none
from ..dense.batch_targets import Annotations, BatchTargets, SamplingResults
from ..dense.prior_grid import flatten_levels
from .dynamic_conv import ChunkedMaskLoss, MaskTargets
from .requirements import get_dice_loss, require_inherited

_SIZE_OF_INTEREST = 8  # the unit of the relative coordinates, in strides


class _Positives(NamedTuple):
    """Those of all images. An index counts within its image."""

    counts: list[int]
    priors: Tensor
    kernel_indices: Tensor
    gt_indices: Tensor


def _find_positives(targets: BatchTargets) -> _Positives:
    images, indices = targets.is_positive.nonzero().unbind(1)
    kernel_indices = indices
    if targets.inside is not None:  # stock indexes all kernels by the rank among the inside priors
        kernel_indices = targets.inside.cumsum(1)[images, indices] - 1
    counts = targets.is_positive.sum(1).tolist()
    gt_indices = targets.gt_inds[images, indices] - 1
    return _Positives(counts, targets.priors[indices], kernel_indices, gt_indices)


def _join_positives(results: Sequence[SamplingResult]) -> _Positives:
    if isinstance(results, SamplingResults):
        return _find_positives(results.targets)
    return _Positives(
        [len(x.pos_inds) for x in results],
        torch.cat([x.pos_priors for x in results]),
        torch.cat([x.pos_inds for x in results]),
        torch.cat([x.pos_assigned_gt_inds for x in results]),
    )


def _upsample_bilinear(maps: Tensor, factor: int) -> Tensor:
    return F.interpolate(maps, scale_factor=factor, mode='bilinear')


def _upload_masks(masks: BaseInstanceMasks, device: torch.device) -> Tensor:
    """`masks.to_tensor` would synchronize."""
    pixels, is_cuda = masks.to_ndarray(), device.type == 'cuda'
    staged = torch.empty(pixels.shape, dtype=torch.bool, device='cpu', pin_memory=is_cuda)
    return staged.copy_(torch.from_numpy(pixels)).to(device, non_blocking=True)


class RTMDetInsHead(StockHead, RTMDetHead):
    """`RTMDetHead` follows the stock class, whose `loss_by_feat` has other parameters."""

    def _resolve_mask_loss(self) -> MaskDiceLoss:
        require_inherited(self, StockHead, '_mask_predict_by_feat_single', 'parse_dynamic_params')
        if self.num_dyconvs < 2:
            raise UnsupportedError('it has num_dyconvs < 2')
        return get_dice_loss(self, 'mean')

    def get_fallback_reasons(self) -> dict[str, str | None]:
        reason = find_unsupported_reason(self._resolve_mask_loss)
        return super().get_fallback_reasons() | {'loss_mask_by_feat': reason}

    @torch.compiler.disable
    def loss_by_feat(
        self,
        cls_scores: Levels,
        bbox_preds: Levels,
        kernel_preds: Levels,
        mask_feat: Tensor,
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict],
        batch_gt_instances_ignore: Sequence[InstanceData] | None = None,
    ) -> dict:
        annotations = Annotations(batch_gt_instances, batch_img_metas, batch_gt_instances_ignore)
        if not self.find_components(cls_scores, annotations):
            outputs = cls_scores, bbox_preds, kernel_preds, mask_feat
            return super().loss_by_feat(*outputs, *annotations)
        for instances in batch_gt_instances:  # as in stock; the assigner reads the tensors
            instances.masks = _upload_masks(instances.masks, mask_feat.device)
        result = self.compute_batched_losses(cls_scores, bbox_preds, annotations)
        assert result is not None
        losses, targets = result
        kernels = flatten_levels(kernel_preds, self.num_gen_params)
        sampled = SamplingResults(targets)
        losses['loss_mask'] = self.loss_mask_by_feat(
            mask_feat, kernels, sampled, batch_gt_instances
        )
        return losses

    @torch.compiler.disable
    def loss_mask_by_feat(
        self,
        mask_feats: Tensor,
        flatten_kernels: Tensor,
        sampling_results_list: Sequence[SamplingResult],
        batch_gt_instances: Sequence[InstanceData],
    ) -> Tensor:
        stride, (height, width) = self.mask_loss_stride, mask_feats.shape[2:]
        factor = self.prior_generator.strides[0][0] // stride
        # For masks of any other size, the releases of mmdet derive different factors.
        image_size = height * factor * stride, width * factor * stride
        batch_masks = [x.masks for x in batch_gt_instances]
        loss = resolve_or_none(self._resolve_mask_loss, ())
        if loss is None or any(x.shape[1:] != image_size for x in batch_masks):
            arguments = flatten_kernels, sampling_results_list, batch_gt_instances
            return super().loss_mask_by_feat(mask_feats, *arguments)

        positives, device = _join_positives(sampling_results_list), mask_feats.device
        count = sum(positives.counts)
        avg_factor = reduce_mean(mask_feats.new_full((1,), count)).clamp_(min=1)[0]
        if not count:
            return mask_feats.sum() * 0
        first_objects = accumulate(map(len, batch_masks[:-1]), initial=0)
        offsets = np.repeat([*enumerate(first_objects)], positives.counts, axis=0)
        images, object_offsets = upload(torch.from_numpy(offsets), device).unbind(1)
        samples = slice(stride // 2, None, stride)
        masks = torch.cat([x[:, samples, samples] for x in batch_masks])
        targets = MaskTargets(masks, positives.gt_indices + object_offsets, positives.counts)
        kernel_rows = images * flatten_kernels.shape[1] + positives.kernel_indices
        total = ChunkedMaskLoss(loss, targets, _upsample_bilinear, factor).compute_conditional(
            mask_feats,
            self.prior_generator.single_level_grid_priors((height, width), 0, device=device),
            flatten_kernels.flatten(0, 1).index_select(0, kernel_rows),
            self.bias_nums,
            centres=positives.priors[:, :2],
            scales=positives.priors[:, 2] * _SIZE_OF_INTEREST,
        )
        return total / avg_factor
