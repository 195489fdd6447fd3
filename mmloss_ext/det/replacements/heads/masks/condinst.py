"""The replacement of CondInst's mask head, which predicts only the masks that it trains on."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from mmdet.models.dense_heads import CondInstMaskHead as StockHead
from mmdet.models.utils import aligned_bilinear
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from torch import Tensor

from .....integration.specification import UnsupportedError
from .....nn import MaskDiceLoss
from ....assigners.ground_truth import upload
from ...loss_traits import has_hooks
from ..dense.base import find_unsupported_reason, resolve_or_none
from .dynamic_conv import ChunkedMaskLoss, MaskTargets
from .requirements import get_dice_loss, require_inherited

_BYPASSED_METHODS = (
    'loss_by_feat', '_get_targets_single', 'forward', 'forward_single', 'parse_dynamic_params',
    'dynamic_conv_forward',
)  # fmt: skip


def _downsample_masks(sample: DetDataSample, stride: int) -> np.ndarray:
    """Return every `stride`-th pixel of the masks, as if they were padded to the batch's shape."""
    masks, shape = sample.gt_instances.masks, sample.metainfo['batch_input_shape']
    if not isinstance(masks, BitmapMasks):
        masks = masks.pad(shape)
    start = stride // 2
    pixels = masks.to_ndarray()[:, start::stride, start::stride]
    padded = np.zeros((len(masks), *(len(range(start, n, stride)) for n in shape)), dtype=bool)
    padded[:, : pixels.shape[1], : pixels.shape[2]] = pixels
    return padded


class CondInstMaskHead(StockHead):
    def _resolve_mask_loss(self) -> MaskDiceLoss:
        require_inherited(self, StockHead, *_BYPASSED_METHODS)
        if has_hooks(self):
            raise UnsupportedError('it has a hook')
        if self.num_layers < 2 or self.feat_channels != self.in_channels:
            raise UnsupportedError('it has num_layers < 2, or feat_channels != in_channels')
        if self.mask_out_stride > self.mask_feat_stride:
            raise UnsupportedError('its mask_out_stride exceeds the stride of its mask features')
        return get_dice_loss(self)

    @torch.compiler.disable
    def _find_mask_loss(self) -> MaskDiceLoss | None:
        return resolve_or_none(self._resolve_mask_loss, ())

    def get_fallback_reasons(self) -> dict[str, str | None]:
        return {'loss': find_unsupported_reason(self._resolve_mask_loss)}

    def _select_positives(self, positives: InstanceData, object_count: int) -> Tensor:
        """Return the indices of the positives of one image that stock trains on."""
        count, device = len(positives), positives.param_preds.device
        if self.max_masks_to_train != -1 and count > self.max_masks_to_train:
            return upload(torch.randperm(count)[: self.max_masks_to_train].cpu(), device)
        indices = torch.arange(count, device=device)
        if self.topk_masks_per_img == -1:
            return indices
        # Stock selects rows of its first argument, and breaks ties as only its own `topk` calls do.
        stub = InstanceData(
            bboxes=indices.new_empty(object_count, 4),
            masks=BitmapMasks(np.zeros((object_count, 1, 1), dtype=np.uint8), 1, 1),
        )
        return self._get_targets_single(indices, stub, positives)[0]

    @torch.compiler.disable(recursive=False)  # `mask_feature_head` may still be compiled
    def loss(
        self,
        x: Sequence[Tensor],
        batch_data_samples: Sequence[DetDataSample],
        positive_infos: Sequence[InstanceData] | None = None,
        **kwargs: object,
    ) -> dict:
        loss = self._find_mask_loss()
        if loss is None or positive_infos is None:
            return super().loss(x, batch_data_samples, positive_infos, **kwargs)
        features = self.mask_feature_head(x)
        arguments = features, batch_data_samples, positive_infos
        return {'loss_mask': self._compute_mask_loss(loss, *arguments)}

    @torch.compiler.disable
    def _compute_mask_loss(
        self,
        loss: MaskDiceLoss,
        features: Tensor,
        samples: Sequence[DetDataSample],
        positive_infos: Sequence[InstanceData],
    ) -> Tensor:
        object_counts = [len(x.gt_instances) for x in samples]
        selections = list(map(self._select_positives, positive_infos, object_counts))
        counts = list(map(len, selections))
        if not any(counts):
            return positive_infos[0].param_preds.new_zeros(())
        first_objects = accumulate(object_counts[:-1], initial=0)
        images = []
        for info, rows, first_object in zip(positive_infos, selections, first_objects, strict=True):
            if len(rows):
                object_indices = info.pos_assigned_gt_inds + first_object
                fields = info.param_preds, info.points, info.strides, object_indices
                images.append([x.index_select(0, rows) for x in fields])
        parameters, points, strides, object_indices = map(torch.cat, zip(*images, strict=True))
        masks = np.concatenate([_downsample_masks(x, self.mask_out_stride) for x in samples])
        device = features.device
        targets = MaskTargets(upload(torch.from_numpy(masks), device), object_indices, counts)
        factor = int(self.mask_feat_stride / self.mask_out_stride)
        total = ChunkedMaskLoss(loss, targets, aligned_bilinear, factor).compute_conditional(
            features,
            self.prior_generator.single_level_grid_priors(features.shape[2:], 0, device=device),
            parameters,
            self.bias_nums,
            centres=points,
            scales=strides * self.size_of_interest,
        )
        return total / sum(counts)
