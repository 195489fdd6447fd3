"""The loss step of heads with dynamic mask convolutions, with and without `accelerate`."""

from collections.abc import Callable, Sequence
from math import ceil

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import Config, DefaultScope
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor

from ..config_lookup import stock_config
from .det_heads import make_head_steps
from .det_inputs import make_random_boxes
from .measure import Step, make_case

# A function from a head to its losses, and the tensors that those are differentiated by.
HeadInputs = tuple[Callable[[BaseModule], dict], list[Tensor]]
Size = tuple[int, int]

_BATCH = 2
_POSITIVES_PER_OBJECT = 9  # CondInst's centre sampling selects 3 x 3 points


def make_objects(count: int, size: Size, class_count: int) -> InstanceData:
    """Random boxes, whose masks are the inscribed ellipses."""
    boxes = make_random_boxes(count, image_size=size)
    rows, columns = np.ogrid[: size[0], : size[1]]
    masks = np.zeros((count, *size), dtype=np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.tolist(), strict=True):
        x = (2 * columns - left - right) / (right - left)
        y = (2 * rows - top - bottom) / (bottom - top)
        mask[:] = y**2 <= 1 - x**2
    labels = torch.randint(class_count, (count,))
    return InstanceData(bboxes=boxes, labels=labels, masks=BitmapMasks(masks, *size))


def _to_leaves(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    return [x.to(device).requires_grad_() for x in tensors]


def _make_rtmdet_inputs(head: BaseModule, objects: list[InstanceData], size: Size) -> HeadInputs:
    device = objects[0].bboxes.device
    strides = [stride for stride, _ in head.prior_generator.strides]

    def make_maps(channels: int) -> list[Tensor]:
        shapes = [[ceil(n / stride) for n in size] for stride in strides]
        return [torch.randn(len(objects), channels, *shape) for shape in shapes]

    scores = _to_leaves([1.5 * x - 4.6 for x in make_maps(head.num_classes)], device)
    distances = [s * (0.5 + 4 * x.sigmoid()) for s, x in zip(strides, make_maps(4), strict=True)]
    distances = _to_leaves(distances, device)
    kernels = _to_leaves([0.3 * x for x in make_maps(head.num_gen_params)], device)
    (features,) = _to_leaves(make_maps(head.num_prototypes)[:1], device)
    metas = [{'img_shape': size, 'pad_shape': size}] * len(objects)

    def compute_losses(head: BaseModule) -> dict:
        instances = [x.new() for x in objects]  # the head replaces their masks with tensors
        return head.loss_by_feat(scores, distances, kernels, features, instances, metas)

    return compute_losses, [*scores, *distances, *kernels, features]


def _make_condinst_inputs(head: BaseModule, objects: list[InstanceData], size: Size) -> HeadInputs:
    """Modifies `head`, so copy it only afterwards."""
    device = objects[0].bboxes.device
    shape = len(objects), head.in_channels, *(ceil(n / head.mask_feat_stride) for n in size)
    (features,) = _to_leaves([torch.randn(shape)], device)
    positives = []
    for instances in objects:
        indices = torch.arange(len(instances)).repeat(_POSITIVES_PER_OBJECT)
        boxes, count = instances.bboxes.cpu()[indices], len(indices)
        fields = InstanceData(
            pos_assigned_gt_inds=indices,
            points=(boxes[:, :2] + boxes[:, 2:]) / 2 + 8 * torch.randn(count, 2),
            strides=8.0 * 2 ** torch.randint(5, (count,)),
            scores=torch.randn(count, 3),
            centernesses=torch.randn(count),
            param_preds=0.3 * torch.randn(count, head.num_params),
        )
        positives.append(fields.to(device))
    head.mask_feature_head = torch.nn.Identity()  # its convolutions are no part of the loss
    metainfo = {'batch_input_shape': size}

    def compute_losses(head: BaseModule) -> dict:
        samples = [DetDataSample(gt_instances=x.new(), metainfo=metainfo) for x in objects]
        return head.loss(features, samples, positives)

    return compute_losses, [features, *(x.param_preds.requires_grad_() for x in positives)]


def _make_solo_inputs(head: BaseModule, objects: list[InstanceData], size: Size) -> HeadInputs:
    device, channels = objects[0].bboxes.device, head.kernel_out_channels

    def make_grids(channels: int) -> list[Tensor]:
        return [torch.randn(len(objects), channels, n, n) for n in head.num_grids]

    kernels = _to_leaves([x / channels**0.5 for x in make_grids(channels)], device)
    scores = _to_leaves([1.5 * x - 4.6 for x in make_grids(head.num_classes)], device)
    shape = len(objects), channels, *(ceil(n / head.mask_stride) for n in size)
    (features,) = _to_leaves([torch.randn(shape)], device)

    def compute_losses(head: BaseModule) -> dict:
        return head.loss_by_feat(kernels, scores, features, objects, [{}] * len(objects))

    return compute_losses, [*kernels, *scores, features]


# The config, the image size and the input generator of each head.
MASK_HEADS = {
    'RTMDet-Ins': ('rtmdet-ins_s_8xb32-300e_coco', (640, 640), _make_rtmdet_inputs),
    'CondInst': ('condinst_r50_fpn_ms-poly-90k_coco_instance', (800, 1344), _make_condinst_inputs),
    'SOLOv2': ('solov2_r50_fpn_1x_coco', (800, 1344), _make_solo_inputs),
}


def load_head_config(kind: str) -> Config:
    model = Config.fromfile(stock_config(f'mmdet::{MASK_HEADS[kind][0]}')).model
    return Config(dict(model.get('mask_head') or model.bbox_head, train_cfg=model.get('train_cfg')))


def build_mask_steps(device: torch.device, kind: str, objects: int) -> dict[str, Step]:
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        stock = MODELS.build(load_head_config(kind)._cfg_dict).to(device)
    _, size, make_inputs = MASK_HEADS[kind]
    instances = [make_objects(objects, size, 80).to(device) for _ in range(_BATCH)]
    compute_losses, leaves = make_inputs(stock, instances, size)
    return make_head_steps(stock, compute_losses, leaves)


CASES = [
    make_case(
        'unedited mask head: {kind}, {objects} objects', build_mask_steps, kind=kind, objects=n
    )
    for kind in MASK_HEADS
    for n in (7, 60)
]
