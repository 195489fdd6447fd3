"""The replacement of a segmentor's `predict`, which does not store the resized logits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from mmengine.structures import PixelData
from mmseg.models import CascadeEncoderDecoder, EncoderDecoder
from mmseg.models.decode_heads import DAHead, EncHead
from mmseg.models.decode_heads.cascade_decode_head import BaseCascadeDecodeHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from torch import Tensor

from ...integration.source_verification import StockCode
from ...integration.specification import ReplacementSpec, SkipCondition, skip_if_overridden
from ...integration.stock import inherits_method
from ...ops import Resize, ResizePlan, is_tracing, predict_classes
from ..lazy_pixel_data import LazyPixelData

Samples = list[SegDataSample]

_HEADS = BaseDecodeHead, BaseCascadeDecodeHead, DAHead, EncHead  # whose `predict` is known


class FusedSegmentor(EncoderDecoder):
    def predict(self, inputs: Tensor, data_samples: Samples | None = None) -> Samples:
        if not _is_supported(self):
            return super().predict(inputs, data_samples)
        logits = _compute_head_logits(self, inputs)
        return _postprocess_logits(self, logits, inputs.shape[2:], data_samples)


@torch.compiler.disable
def _is_supported(segmentor: EncoderDecoder) -> bool:
    """Checked in each call, because `test_cfg` and the head may change after acceleration."""
    if torch.jit.is_tracing() or is_tracing():  # an exported graph needs torch's operators
        return False
    return not isinstance(SPEC.create_replacement(segmentor), str)


def _get_last_head(segmentor: EncoderDecoder) -> BaseDecodeHead:
    is_cascade = isinstance(segmentor, CascadeEncoderDecoder)
    return segmentor.decode_head[-1] if is_cascade else segmentor.decode_head


def _compute_head_logits(segmentor: EncoderDecoder, inputs: Tensor) -> Tensor:
    """Return what the stock code passes to `predict_by_feat`."""
    features, head = segmentor.extract_feat(inputs), _get_last_head(segmentor)
    if isinstance(segmentor, CascadeEncoderDecoder):
        logits = segmentor.decode_head[0].forward(features)
        for stage in range(1, segmentor.num_stages - 1):
            logits = segmentor.decode_head[stage].forward(features, logits)
        return head.forward(features, logits)
    has_other_outputs = inherits_method(head, DAHead, 'predict') or (
        inherits_method(head, EncHead, 'predict') and head.use_se_loss
    )
    outputs = head.forward(features)
    return outputs[0] if has_other_outputs else outputs


def _create_resize(size: Sequence[int], align_corners: bool) -> Resize | None:
    if np.shape(size) != (2,) or min(size) < 1:
        return None
    return Resize((int(size[0]), int(size[1])), bool(align_corners))


def _plan_resize(first: Resize | None, meta: dict, align_corners: bool) -> ResizePlan | None:
    """Return None for metadata that is invalid, so that the stock code reports it."""
    second = _create_resize(meta.get('ori_shape', ()), align_corners)
    if first is None or second is None:
        return None
    left, right, top, bottom = meta.get('img_padding_size', meta.get('padding_size', [0] * 4))
    height, width = first.size
    rows, columns = range(height)[top : height - bottom], range(width)[left : width - right]
    if meta.get('flip'):
        match meta.get('flip_direction'):
            case 'horizontal':
                columns = columns[::-1]
            case 'vertical':
                rows = rows[::-1]
            case _:
                return None
    return ResizePlan(first, rows, columns, second) if rows and columns else None


@torch.compiler.disable
def _postprocess_logits(
    segmentor: EncoderDecoder, logits: Tensor, input_size: torch.Size, samples: Samples | None
) -> Samples:
    """The stock code handles logits with a gradient, whose graph must be recorded now."""
    head = _get_last_head(segmentor)
    if samples is None:
        metas = [{'img_shape': input_size, 'ori_shape': input_size}] * len(logits)
    else:
        metas = [sample.metainfo for sample in samples]
    size = metas[0]['img_shape']
    if 'pad_shape' in metas[0] and not isinstance(size, torch.Size):
        size = metas[0]['pad_shape'][:2]
    first = _create_resize(size, head.align_corners)
    plans = [x for meta in metas if (x := _plan_resize(first, meta, segmentor.align_corners))]
    needs_gradient = logits.requires_grad and torch.is_grad_enabled()
    if needs_gradient or logits.shape[1] == 1 or not len(plans) == len(metas) == len(logits):
        return segmentor.postprocess_result(head.predict_by_feat(logits, metas), samples)
    logits = logits.detach()
    if logits.dtype != torch.float32:  # autocast promotes a resize in some versions of torch
        logits = logits.to(Resize((1, 1), False).apply(logits[:1, :1]).dtype)
    samples = samples or [SegDataSample() for _ in plans]
    for sample, image_logits, plan in zip(samples, logits, plans, strict=True):
        sample.seg_logits = LazyPixelData(partial(plan.apply, image_logits))
        sample.pred_sem_seg = PixelData(data=predict_classes(image_logits, plan)[None])
    return samples


def _has_own_encode_decode(segmentor: EncoderDecoder, _: object) -> bool:
    is_cascade = isinstance(segmentor, CascadeEncoderDecoder)
    stock = CascadeEncoderDecoder if is_cascade else EncoderDecoder
    return not inherits_method(segmentor, stock, 'encode_decode')


def _has_own_head_prediction(segmentor: EncoderDecoder, _: object) -> bool:
    head = _get_last_head(segmentor)
    has_known_predict = any(inherits_method(head, cls, 'predict') for cls in _HEADS)
    return not (has_known_predict and inherits_method(head, BaseDecodeHead, 'predict_by_feat'))


SPEC: ReplacementSpec[type] = ReplacementSpec(
    StockCode(EncoderDecoder, ('predict',)),
    lambda segmentor, _: FusedSegmentor,
    skip_conditions=(
        skip_if_overridden(EncoderDecoder, 'inference'),
        skip_if_overridden(EncoderDecoder, 'whole_inference'),
        skip_if_overridden(EncoderDecoder, 'postprocess_result'),
        SkipCondition('it overrides encode_decode', _has_own_encode_decode),
        SkipCondition('its head overrides predict or predict_by_feat', _has_own_head_prediction),
        SkipCondition(
            "its test_cfg.mode is not 'whole'",
            lambda segmentor, _: getattr(segmentor.test_cfg, 'mode', None) != 'whole',
        ),
        SkipCondition(
            'it has one output channel',
            lambda segmentor, _: getattr(segmentor, 'out_channels', None) == 1,
        ),
    ),
    dependencies=(
        StockCode(CascadeEncoderDecoder, ('encode_decode',)),
        *(StockCode(cls, ('predict',)) for cls in _HEADS),
    ),
)
