"""One call of each formula of the assigners, and of the replacements of mmdet's components."""

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.registry import DefaultScope

from mmloss_ext.det.replacements.components import get_patched_class
from tests.det import test_assigners
from tests.det.helpers import make_random_boxes

ASSIGNERS = [
    *test_assigners.DEFAULT_CONFIGS,
    *test_assigners.NON_DEFAULT_CONFIGS,
    dict(test_assigners.MAX_IOU, iou_calculator=dict(type='BoxOverlaps', kind='nwd')),
]
BOX_LOSSES = [
    *(dict(type='IoULoss', mode=mode) for mode in ('linear', 'square', 'log')),
    *(dict(type=f'{kind}Loss') for kind in ('GIoU', 'DIoU', 'CIoU', 'L1', 'MSE', 'SmoothL1')),
]
MATCH_COSTS = [
    dict(type='FocalLossCost'),
    *(dict(type='BBoxL1Cost', box_format=box_format) for box_format in ('xyxy', 'xywh')),
    *(dict(type='IoUCost', iou_mode=mode) for mode in ('iou', 'giou')),
    dict(type='BoxIoUCost', kind='ciou'),
]


def build_replacement(registry, config):
    with DefaultScope.overwrite_default_scope('mmdet'):
        component = registry.build(config)
    component.__class__ = get_patched_class(type(component))
    return component


def run_detector_formulas(dtype):
    """Predictions have `dtype`, as under autocast. Priors and ground truth are float32."""
    boxes = make_random_boxes(4) + torch.tensor([0, 0, 14, 14])
    for config in ASSIGNERS:
        inputs = test_assigners.make_inputs(config, boxes)
        pred, ground_truth = inputs[0], inputs[-2]
        pred.bboxes, pred.scores = pred.bboxes.to(dtype), pred.scores.to(dtype)
        test_assigners.run_assigner(config, inputs)
    for config in MATCH_COSTS:
        build_replacement(TASK_UTILS, config)(pred, ground_truth, {'img_shape': (128, 128)})
    for config in BOX_LOSSES:
        pred_boxes = (boxes + 1).to(dtype).requires_grad_()
        build_replacement(MODELS, config)(pred_boxes, boxes, torch.ones(4, 4)).backward()
    loss = build_replacement(MODELS, dict(type='CrossEntropyLoss', use_sigmoid=True))
    for target in torch.arange(4), torch.rand(4, 3):
        loss(torch.randn(4, 3).to(dtype).requires_grad_(), target).backward()
