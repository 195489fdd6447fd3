"""Stock detectors with reduced widths and depths, and inputs for them."""

import copy
from functools import cache

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData, PixelData

from mmloss_ext import stock_config
from tests.det.loss_helpers import compute_loss_and_gradient as compute_loss_and_gradient

IMAGE_SIZE = 128
CHANNELS = 32
CLASSES = 3
GT_BOXES = torch.tensor([[10.0, 12, 60, 70], [64, 40, 120, 110], [20, 84, 52, 118]])
FASTER_RCNN = '_base_/models/faster-rcnn_r50_fpn.py'
RETINANET = '_base_/models/retinanet_r50_fpn.py'


def shrink_config_in_place(node, widths=True):
    if isinstance(node, list):
        for child in node:
            shrink_config_in_place(child, widths)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key.endswith(('channel', 'channels', '_dims')) and value in (256, 512, 1024, 2048):
                node[key] = CHANNELS if widths else value
            elif key == 'num_classes' and value not in (1, 183):  # CrowdDet; HTC's semantic branch
                node[key] = CLASSES
            elif key == 'num_queries':
                node[key] = 10
            elif key == 'num_points' and value > 1000:  # Mask2Former's sampled points per mask
                node[key] = 100
            elif key == 'num_feats':
                node[key] = CHANNELS // 2 if widths else value
            elif key in ('max_per_img', 'nms_pre'):
                node[key] = 40
            elif key in ('stacked_convs', 'num_convs') or (key == 'num_layers' and value >= 6):
                node[key] = min(value, 2)
            else:
                shrink_config_in_place(value, widths)


def shrink_model_config(model):
    model = copy.deepcopy(model)
    shrink_config_in_place(model, widths=model.type != 'DINO')  # its decoder has a fixed width
    if model.type == 'DDOD':  # deformable convolutions need larger maps
        model.bbox_head.use_dcn = False
    if model.backbone.type == 'ResNet':
        model.backbone.update(depth=18, base_channels=4, init_cfg=None, frozen_stages=-1)
        model.backbone.norm_eval = False
        if consumer := model.get('neck') or model.get('panoptic_head'):
            widths = [4 * 2**stage for stage in model.backbone.out_indices]
            consumer.in_channels = widths[0] if isinstance(consumer.in_channels, int) else widths
    return model


@cache
def _load_cached_config(name):
    return shrink_model_config(Config.fromfile(stock_config(f'mmdet::{name}')).model)


def load_model_config(name):
    return copy.deepcopy(_load_cached_config(name))


def build_module(cfg):
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(cfg)
    if hasattr(model, 'level_embed'):  # uninitialized, and sometimes NaN, until init_weights
        torch.nn.init.normal_(model.level_embed)
    return model


def build_roi_head(name=FASTER_RCNN, sampler=None, **bbox_head):
    """The RoI head of a stock config, with this sampler and these options in every stage."""
    model = load_model_config(name)
    train_cfg, heads = model.train_cfg.rcnn, model.roi_head.bbox_head
    for stage in train_cfg if isinstance(train_cfg, list) else [train_cfg]:
        stage.sampler = sampler or stage.sampler
    for head in heads if isinstance(heads, list) else [heads]:
        for key, value in bbox_head.items():
            head[key] = value
    model.roi_head.update(train_cfg=train_cfg, test_cfg=model.test_cfg.rcnn)
    return build_module(model.roi_head)


def make_data_sample(boxes=GT_BOXES, classes=CLASSES):
    masks = torch.zeros(len(boxes), IMAGE_SIZE, IMAGE_SIZE, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.long(), strict=True):
        mask[top:bottom, left:right] = 1
    shape = (IMAGE_SIZE, IMAGE_SIZE)
    shapes = dict.fromkeys(('img_shape', 'ori_shape', 'pad_shape', 'batch_input_shape'), shape)
    return DetDataSample(
        metainfo=dict(shapes, scale_factor=(1.0, 1.0)),
        gt_instances=InstanceData(
            bboxes=boxes.clone(),
            labels=torch.arange(len(boxes)) % classes,
            masks=BitmapMasks(masks.numpy(), *shape),
        ),
        ignored_instances=InstanceData(bboxes=boxes[:0], labels=torch.zeros(0).long()),
        gt_sem_seg=PixelData(sem_seg=torch.zeros(1, *shape, dtype=torch.long)),
    )


def make_random_boxes(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corner = 80 * torch.rand(count, 2, generator=generator)
    return torch.cat([corner, corner + 6 + 40 * torch.rand(count, 2, generator=generator)], 1)


def make_proposals():
    """Boxes clustered around `GT_BOXES`, followed by random boxes."""
    noise = torch.randn(24, 4, generator=torch.Generator().manual_seed(1))
    return torch.cat([GT_BOXES.repeat(8, 1) + 4 * noise, make_random_boxes(40)])


def make_features(images=1):
    generator = torch.Generator().manual_seed(2)
    shapes = [
        (images, CHANNELS, IMAGE_SIZE // stride, IMAGE_SIZE // stride)
        for stride in (4, 8, 16, 32, 64)
    ]
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def sum_losses(losses):
    terms = [value for name, value in losses.items() if 'loss' in name]
    return sum(t.mean() for term in terms for t in (term if isinstance(term, list) else [term]))


def run_roi_step(head, gt_boxes=(GT_BOXES,)):
    """Returns the losses of one training step. The gradients remain on `head`."""
    rois = [InstanceData(bboxes=make_proposals()) for _ in gt_boxes]
    losses = head.loss(
        make_features(len(gt_boxes)), rois, [make_data_sample(boxes) for boxes in gt_boxes]
    )
    sum_losses(losses).backward()
    return losses


def run_detector_step(model, gt_boxes=(GT_BOXES, GT_BOXES[:2])):
    images = torch.randn(
        len(gt_boxes), 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(3)
    )
    classes = 1 if type(model).__name__ == 'CrowdDet' else CLASSES
    losses = model.loss(images, [make_data_sample(boxes, classes) for boxes in gt_boxes])
    sum_losses(losses).backward()
    return losses


def assert_trains(module, losses):
    """Asserts a finite loss, and a finite gradient for every parameter, as DDP requires."""
    assert sum_losses(losses).isfinite()
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name
