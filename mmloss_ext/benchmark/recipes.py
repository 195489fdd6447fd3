"""Whole training iterations of zoo recipes, at their own batch and crop size. They need a GPU."""

from functools import partial

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from .det_inputs import make_random_boxes
from .iteration import Recipe, build_steps
from .measure import Case


def _make_det_samples(recipe: Recipe, model: BaseModel, object_count: int) -> list[DetDataSample]:
    size = recipe.image_size
    metainfo = {'img_shape': size, 'ori_shape': size, 'scale_factor': (1.0, 1.0)}
    samples = []
    for _ in range(recipe.batch_size):
        boxes = make_random_boxes(object_count, image_size=size)
        instances = InstanceData(bboxes=boxes, labels=torch.randint(80, (object_count,)))
        if 'mask' in recipe.config or '-ins_' in recipe.config:
            masks = torch.zeros(object_count, *size, dtype=torch.uint8)
            for mask, (left, top, right, bottom) in zip(masks, boxes.long(), strict=True):
                mask[top:bottom, left:right] = 1
            instances.masks = BitmapMasks(masks.numpy(), *size)
        samples.append(DetDataSample(gt_instances=instances, metainfo=metainfo))
    return samples


_CITYSCAPES, _SQUARE, _ADE20K = (512, 1024), (1024, 1024), (512, 512)
_COCO, _MOSAIC = (800, 1344), (640, 640)
_COCO_SAMPLES = partial(_make_det_samples, object_count=7)
_MOSAIC_SAMPLES = partial(_make_det_samples, object_count=25)
RECIPES = {
    'PSPNet-R50': Recipe('mmseg::pspnet_r50-d8_4xb2-40k_cityscapes-512x1024', 2, _CITYSCAPES),
    'UPerNet-R50': Recipe('mmseg::upernet_r50_4xb4-80k_ade20k-512x512', 4, _ADE20K),
    'SegFormer-B0': Recipe('mmseg::segformer_mit-b0_8xb2-160k_ade20k-512x512', 2, _ADE20K),
    'DDRNet-23-slim': Recipe(
        'mmseg::ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024', 6, _SQUARE
    ),
    'PIDNet-S': Recipe('mmseg::pidnet-s_2xb6-120k_1024x1024-cityscapes', 6, _SQUARE),
    'BiSeNetV2 OHEM': Recipe(
        'mmseg::bisenetv2_fcn_4xb4-ohem-160k_cityscapes-1024x1024', 4, _SQUARE
    ),
    'STDC1': Recipe('mmseg::stdc1_4xb12-80k_cityscapes-512x1024', 12, _CITYSCAPES),
    'Mask2Former-R50': Recipe('mmseg::mask2former_r50_8xb2-160k_ade20k-512x512', 2, _ADE20K),
    'Faster R-CNN': Recipe('mmdet::faster-rcnn_r50_fpn_1x_coco', 2, _COCO, _COCO_SAMPLES),
    'Mask R-CNN': Recipe('mmdet::mask-rcnn_r50_fpn_1x_coco', 2, _COCO, _COCO_SAMPLES),
    'RetinaNet': Recipe('mmdet::retinanet_r50_fpn_1x_coco', 2, _COCO, _COCO_SAMPLES),
    'GFL': Recipe('mmdet::gfl_r50_fpn_1x_coco', 2, _COCO, _COCO_SAMPLES),
    'RTMDet-s': Recipe('mmdet::rtmdet_s_8xb32-300e_coco', 32, _MOSAIC, _MOSAIC_SAMPLES),
    'YOLOX-s': Recipe('mmdet::yolox_s_8xb8-300e_coco', 8, _MOSAIC, _MOSAIC_SAMPLES),
    'RTMDet-Ins-s': Recipe('mmdet::rtmdet-ins_s_8xb32-300e_coco', 32, _MOSAIC, _MOSAIC_SAMPLES),
    'DINO': Recipe('mmdet::dino-4scale_r50_8xb2-12e_coco', 2, _COCO, _COCO_SAMPLES),
}
CASES = [
    Case(f'recipe: {name}, {precision}', partial(build_steps, recipe, use_amp), needs_gpu=True)
    for name, recipe in RECIPES.items()
    for precision, use_amp in (('float32', False), ('AMP', True))
]
