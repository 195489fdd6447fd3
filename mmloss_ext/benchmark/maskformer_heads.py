"""The loss step of MaskFormer and Mask2Former, with and without `accelerate`."""

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from .det_heads import build_head, make_head_steps
from .measure import Step, make_case

_BATCH, _QUERIES, _MASK_STRIDE, _PATCH_SIZE = 2, 100, 4, 32
_CONFIGS = {
    'Mask2Former': 'mask2former_r50_8xb2-lsj-50e_coco-panoptic',
    'MaskFormer': 'maskformer_r50_ms-16xb1-75e_coco',
}


def _make_segments(count: int, size: int) -> InstanceData:
    """Masks of random patches, which together cover the image."""
    patches = torch.randint(count, (size // _PATCH_SIZE, size // _PATCH_SIZE))
    indices = patches.repeat_interleave(_PATCH_SIZE, 0).repeat_interleave(_PATCH_SIZE, 1)
    labels = torch.arange(count)
    return InstanceData(labels=labels, masks=(indices == labels[:, None, None]).long())


def build_steps(device: torch.device, kind: str, size: int, objects: int) -> dict[str, Step]:
    torch.manual_seed(0)
    stock = build_head(_CONFIGS[kind], 'panoptic_head').to(device)
    segments = [_make_segments(objects, size).to(device) for _ in range(_BATCH)]
    leaves: list[Tensor] = []

    def make_leaf(*shape: int) -> Tensor:
        leaves.append(torch.randn(shape, device=device, requires_grad=True))
        return leaves[-1]

    def make_layers(*shape: int) -> Tensor | list[Tensor]:
        layer_count = stock.transformer_decoder.num_layers
        if kind == 'MaskFormer':
            return make_leaf(layer_count, _BATCH, _QUERIES, *shape)
        return [make_leaf(_BATCH, _QUERIES, *shape) for _ in range(layer_count + 1)]

    scores = make_layers(stock.num_classes + 1)
    masks = make_layers(size // _MASK_STRIDE, size // _MASK_STRIDE)
    metas: list[dict] = [{}] * _BATCH
    return make_head_steps(stock, lambda x: x.loss_by_feat(scores, masks, segments, metas), leaves)


_CASE_NAME = 'unedited mask head: {kind}, {size}x{size}, {objects} objects'
CASES = [
    make_case(_CASE_NAME, build_steps, kind='Mask2Former', size=1024, objects=15),
    make_case(_CASE_NAME, build_steps, kind='Mask2Former', size=512, objects=10),
    make_case(_CASE_NAME, build_steps, kind='MaskFormer', size=512, objects=10),
]
