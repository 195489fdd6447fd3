"""The loss step of common detectors, from their stock configs, with and without `accelerate`."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope, MessageHub
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor

from ..acceleration import accelerate
from ..config_lookup import stock_config
from .det_inputs import make_random_boxes
from .measure import FUSED, Step, make_case

_CLASSES, _QUERIES, _LAYERS = 80, 900, 6


def _make_logits(shape: tuple, stride: int = 1) -> Tensor:
    return 1.5 * torch.randn(shape) - 4.6


def _make_noise(shape: tuple, stride: int) -> Tensor:
    return 0.5 * torch.randn(shape)


def _make_distances(shape: tuple, stride: int) -> Tensor:
    """In units of the stride."""
    return 0.5 + 4 * torch.rand(shape)


class Detector(NamedTuple):
    config: str
    image_size: tuple[int, int]
    outputs: Sequence[tuple[int, Callable]]  # each map's channels, and its generator(shape, stride)
    head: str = 'bbox_head'
    batch_size: int = 2  # the recipe's, on each GPU


_SQUARE, _WIDE = (640, 640), (800, 1344)
_SCORES, _DELTAS = (_CLASSES, _make_logits), (4, _make_noise)
_PROBABILITIES = _CLASSES, lambda shape, stride: _make_logits(shape).sigmoid()
_PIXEL_DISTANCES = 4, lambda shape, stride: stride * _make_distances(shape, stride)
_YOLOX_OUTPUTS = [_SCORES, (4, lambda shape, s: 1 + _make_noise(shape, s)), (1, _make_logits)]
_RETINANET_OUTPUTS = [(9 * _CLASSES, _make_logits), (36, _make_noise)]
_RPN_OUTPUTS = [(3, _make_noise), (12, _make_noise)]
DETECTORS = {
    'RTMDet': Detector(
        'rtmdet_s_8xb32-300e_coco', _SQUARE, [_SCORES, _PIXEL_DISTANCES], batch_size=32
    ),
    'YOLOX': Detector('yolox_s_8xb8-300e_coco', _SQUARE, _YOLOX_OUTPUTS, batch_size=8),
    'RetinaNet': Detector('retinanet_r50_fpn_1x_coco', _WIDE, _RETINANET_OUTPUTS),
    'ATSS': Detector('atss_r50_fpn_1x_coco', _WIDE, [_SCORES, _DELTAS, (1, _make_noise)]),
    'GFL': Detector('gfl_r50_fpn_1x_coco', _WIDE, [_SCORES, (68, _make_noise)]),
    'TOOD': Detector('tood_r50_fpn_1x_coco', _WIDE, [_PROBABILITIES, (4, _make_distances)]),
    'RPN': Detector('faster-rcnn_r50_fpn_1x_coco', _WIDE, _RPN_OUTPUTS, 'rpn_head'),
    'DINO': Detector('dino-4scale_r50_8xb2-12e_coco', _WIDE, []),
}


def build_head(config: str, name: str) -> BaseModule:
    """Build the head `name` of a stock detector."""
    model = Config.fromfile(stock_config(f'mmdet::{config}')).model
    head_cfg = dict(model[name], train_cfg=model.train_cfg.get('rpn', model.train_cfg))
    with DefaultScope.overwrite_default_scope('mmdet'):
        return MODELS.build(Config(head_cfg)._cfg_dict)


def make_head_steps(
    stock: BaseModule, compute_losses: Callable[[BaseModule], dict], leaves: list[Tensor]
) -> dict[str, Step]:
    """Each step sums a head's losses, and differentiates that with respect to `leaves`."""

    def run_step(head: BaseModule) -> object:
        values = compute_losses(head).values()
        terms = [
            x.view(()) for value in values for x in (value if type(value) is list else [value])
        ]
        total = torch.stack(terms).sum()
        return total, torch.autograd.grad(total, leaves, allow_unused=True)

    heads = {FUSED: accelerate(copy.deepcopy(stock)), 'mmdet': stock}
    return {name: partial(run_step, head) for name, head in heads.items()}


def _make_query_outputs(batch_size: int, box_count: int) -> tuple[list[list[Tensor]], dict]:
    """Return DINO's scores and boxes, of the decoder and the encoder, and its `dn_meta`."""
    group_count = max(100 // max(box_count, 1), 1)
    denoising_count = 2 * box_count * group_count
    outputs = []
    for shape in (_LAYERS, batch_size, denoising_count + _QUERIES), (batch_size, _QUERIES):
        outputs.append([_make_logits((*shape, _CLASSES))])
        outputs.append([torch.rand(*shape, 4) * torch.tensor([1, 1, 0.3, 0.3])])
    meta = {'num_denoising_groups': group_count, 'num_denoising_queries': denoising_count}
    return outputs, {'dn_meta': meta}


def build_head_steps(
    device: torch.device, kind: str, boxes: int, batch_size: int = 2
) -> dict[str, Step]:
    torch.manual_seed(0)
    detector = DETECTORS[kind]
    stock = build_head(detector.config, detector.head).to(device)
    height, width = size = detector.image_size
    outputs, kwargs = ([], {}) if detector.outputs else _make_query_outputs(batch_size, boxes)
    for channels, make_values in detector.outputs:
        strides = [stride for stride, _ in stock.prior_generator.strides]
        shapes = {s: (batch_size, channels, ceil(height / s), ceil(width / s)) for s in strides}
        outputs.append([make_values(shape, stride) for stride, shape in shapes.items()])
    outputs = [[x.to(device).requires_grad_() for x in levels] for levels in outputs]
    class_count = 1 if kind == 'RPN' else _CLASSES
    kwargs['batch_gt_instances'] = [
        InstanceData(
            bboxes=make_random_boxes(boxes, image_size=size),
            labels=torch.randint(class_count, (boxes,)),
        ).to(device)
        for _ in range(batch_size)
    ]
    kwargs['batch_img_metas'] = [{'img_shape': size, 'pad_shape': size}] * batch_size
    arguments = outputs if detector.outputs else [x for (x,) in outputs]

    def compute_losses(head: BaseModule) -> dict:
        MessageHub.get_current_instance().update_info('epoch', 10)  # after TOOD's warm-up
        return head.loss_by_feat(*arguments, **kwargs)

    return make_head_steps(stock, compute_losses, [x for levels in outputs for x in levels])


_CASE_NAME = 'unedited detector: {kind}, {boxes} boxes, {batch_size} images'
CASES = [
    make_case(_CASE_NAME, build_head_steps, kind=kind, boxes=boxes, batch_size=batch_size)
    for kind, detector in DETECTORS.items()
    for batch_size, boxes in ((detector.batch_size, 7), (2, 100))
]
