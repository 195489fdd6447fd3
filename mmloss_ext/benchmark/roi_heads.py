"""The targets and losses of Mask R-CNN's heads, with and without `accelerate`."""

import copy
from functools import partial

import torch
from mmdet.models import StandardRoIHead
from mmdet.registry import MODELS
from mmdet.structures.mask import BitmapMasks
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData

from ..acceleration import accelerate
from ..config_lookup import stock_config
from .det_inputs import jitter_boxes, make_random_boxes
from .measure import FUSED, Step, make_case

_BATCH, _CLASSES, _PROPOSALS = 2, 80, 1000
_IMAGE_SIZE = 800, 1344


def _build_roi_head() -> StandardRoIHead:
    model = Config.fromfile(stock_config('mmdet::_base_/models/mask-rcnn_r50_fpn.py')).model
    with DefaultScope.overwrite_default_scope('mmdet'):
        return MODELS.build(Config(dict(model.roi_head, train_cfg=model.train_cfg.rcnn))._cfg_dict)


def _make_ground_truth(count: int) -> InstanceData:
    """Each mask is the ellipse that its box encloses."""
    boxes = make_random_boxes(count, image_size=_IMAGE_SIZE)
    centres, radii = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    x, y = (
        ((torch.arange(length) + 0.5 - centres[:, k, None]) / radii[:, k, None]) ** 2
        for k, length in enumerate(_IMAGE_SIZE[::-1])
    )
    masks = BitmapMasks((x[:, None] <= 1 - y[..., None]).byte().numpy(), *_IMAGE_SIZE)
    return InstanceData(bboxes=boxes, labels=torch.randint(_CLASSES, (count,)), masks=masks)


def build_mask_steps(device: torch.device, boxes: int) -> dict[str, Step]:
    """Each image fills the recipe's quota of 128 positive RoIs."""
    torch.manual_seed(0)
    stock = _build_roi_head().to(device)
    gt_list, sampled = [], []
    for _ in range(_BATCH):
        gt = _make_ground_truth(boxes)
        priors = jitter_boxes(gt.bboxes[torch.randint(boxes, (_PROPOSALS,))], 0.2)
        gt, proposals = gt.to(device), InstanceData(priors=priors.to(device))
        assigned = stock.bbox_assigner.assign(proposals, gt)
        sampled.append(stock.bbox_sampler.sample(assigned, proposals, gt))
        gt_list.append(gt)
    size = stock.train_cfg.mask_size
    shape = sum(len(result.pos_inds) for result in sampled), _CLASSES, size, size
    logits = torch.randn(shape, device=device, requires_grad=True)

    def run_step(head: StandardRoIHead) -> object:
        outputs = head.mask_head.loss_and_target(logits, sampled, gt_list, head.train_cfg)
        loss = outputs['loss_mask']['loss_mask']
        return loss, torch.autograd.grad(loss, logits)

    heads = {FUSED: accelerate(copy.deepcopy(stock)), 'mmdet': stock}
    return {name: partial(run_step, head) for name, head in heads.items()}


CASES = [
    make_case('unedited mask head: Mask R-CNN, {boxes} boxes', build_mask_steps, boxes=boxes)
    for boxes in (7, 60)
]
