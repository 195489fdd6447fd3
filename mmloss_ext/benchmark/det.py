"""Detection benchmarks on mmdet's real RoI head, and of registered losses against mmdet's."""

from collections.abc import Callable
from functools import partial

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData

from ..config_lookup import stock_config
from . import det_inputs
from .det_inputs import IMAGE_SIZE, jitter_boxes, make_random_boxes
from .measure import FUSED, Step, make_backward_step, make_case


def build_roi_head_steps(device: torch.device, proposals: int, num: int) -> dict[str, Step]:
    """The RoI head of Faster R-CNN R50-FPN on one image, with one `num` for all samplers."""
    torch.manual_seed(0)
    model = Config.fromfile(stock_config('mmdet::_base_/models/faster-rcnn_r50_fpn.py')).model
    sizes = [(IMAGE_SIZE[0] // stride, IMAGE_SIZE[1] // stride) for stride in (4, 8, 16, 32)]
    features = [torch.randn(1, 256, *size, device=device, requires_grad=True) for size in sizes]
    gt_boxes = make_random_boxes(8, min_size=48)
    positives = jitter_boxes(gt_boxes.repeat(proposals // 40, 1), 0.3)
    boxes = torch.cat([positives, make_random_boxes(proposals - len(positives))]).to(device)
    gt_instances = InstanceData(bboxes=gt_boxes, labels=torch.arange(8)).to(device)
    samples = [DetDataSample(gt_instances=gt_instances)]

    def make_step(**sampler: object) -> Step:
        torch.manual_seed(0)
        train_cfg = {**model.train_cfg.rcnn, 'sampler': dict(num=num, **sampler)}
        with DefaultScope.overwrite_default_scope('mmdet'):
            head = MODELS.build(Config({**model.roi_head, 'train_cfg': train_cfg})).to(device)

        def run_step() -> object:
            losses = head.loss(features, [InstanceData(bboxes=boxes)], samples)
            total = losses['loss_cls'] + losses['loss_bbox']
            return torch.autograd.grad(total, [*features, *head.parameters()])

        return run_step

    return {
        FUSED: make_step(type='HardRoISampler'),
        'OHEMSampler': make_step(type='OHEMSampler', pos_fraction=0.25),
        'RandomSampler (no mining)': make_step(type='RandomSampler', pos_fraction=0.25),
    }


# For each loss: the fused config, mmdet's config, and the inputs that a head passes.
_BOXES = det_inputs.make_box_pairs
_ANCHORS = partial(det_inputs.make_anchor_inputs, classes=10)
_ROIS, _QUALITIES = det_inputs.make_roi_inputs, det_inputs.make_quality_inputs
_CROSS_ENTROPY = dict(type='ClsCrossEntropyLoss'), dict(type='CrossEntropyLoss')
_SIGMOID_CE, _STOCK_SIGMOID_CE = (cfg | {'use_sigmoid': True} for cfg in _CROSS_ENTROPY)
_DISTRIBUTION_FOCAL = dict(type='BoxDistributionFocalLoss'), dict(type='DistributionFocalLoss')
MODULES: dict[str, tuple[dict, dict, Callable]] = {
    'L1': (dict(type='BoxCoordLoss', kind='l1'), dict(type='L1Loss'), _BOXES),
    'smooth L1': (dict(type='BoxCoordLoss'), dict(type='SmoothL1Loss'), _BOXES),
    'GHM-R': (dict(type='BoxCoordLoss', kind='ghm'), dict(type='GHMR'), _BOXES),
    'GIoU': (dict(type='BoxIoULoss'), dict(type='GIoULoss'), _BOXES),
    'Focal-EIoU': (dict(type='FocalEIoULoss'), dict(type='CIoULoss'), _BOXES),
    'WIoU': (dict(type='BoxIoULoss', kind='wiou'), dict(type='CIoULoss'), _BOXES),
    'focal': (dict(type='ClsFocalLoss'), dict(type='FocalLoss'), _ANCHORS),
    'quality focal': (dict(type='ClsQualityFocalLoss'), dict(type='QualityFocalLoss'), _QUALITIES),
    'distribution focal': (*_DISTRIBUTION_FOCAL, det_inputs.make_distance_inputs),
    'GHM-C': (dict(type='ClsGHMLoss'), dict(type='GHMC'), _ANCHORS),
    'sigmoid CE': (_SIGMOID_CE, _STOCK_SIGMOID_CE, _ANCHORS),
    'softmax CE': (*_CROSS_ENTROPY, partial(_ROIS, classes=10)),
    'softmax CE of 81': (*_CROSS_ENTROPY, partial(_ROIS, classes=81)),
    'mask Dice': (dict(type='MaskDiceLoss'), dict(type='DiceLoss'), det_inputs.make_mask_inputs),
}


def build_module_steps(device: torch.device, loss: str, rows: int) -> dict[str, Step]:
    fused, stock, make_inputs = MODULES[loss]
    inputs = make_inputs(device, rows)
    return {
        name: make_backward_step(MODELS.build(cfg).to(device), *inputs, avg_factor=rows)
        for name, cfg in ((FUSED, fused), (f'mmdet {stock["type"]}', stock))
    }


CASES = [
    make_case('roi head, {num} of {proposals} RoIs', build_roi_head_steps, proposals=total, num=num)
    for total, num in ((1000, 512), (2000, 128))
]
CASES += [
    make_case('det module: {loss}, {rows} rows', build_module_steps, loss=loss, rows=rows)
    for loss in MODULES
    for rows in (700, 30_000, 1_000_000)
]
