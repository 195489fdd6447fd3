"""A config's model and a synthetic batch, small enough for a training step to take a second."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from mmengine.config import Config, ConfigDict
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import DATASETS, FUNCTIONS, MODELS, TRANSFORMS, Registry
from mmengine.structures import InstanceData, PixelData
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..seg.head_specs import get_head_spec
from .config_tree import get_option_name, get_type_name, list_entries, resolve_package, walk_config
from .head_builder import copy_model_config

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample
    from mmseg.structures import SegDataSample

_SEG_IMAGE_SIZE = 64
_DET_IMAGE_SIZE = 256  # DINO selects 900 feature map positions
_LARGE_IMAGE_SIZE = 512  # for the pooling kernel of LR-ASPP
_BOXES = torch.tensor([[20.0, 24, 120, 140], [128, 80, 240, 220], [40, 168, 88, 232]])
_PROPOSAL_COUNT = 16
_STOCK_PACKAGES = {'mmcv', 'mmdet', 'mmengine', 'mmseg'}
_DATASET_OPTIONS = 'dataset', 'datasets'
# The channel count of each input branch is the head's in_channels over its divisor.
_BRANCH_DIVISORS = {'DDRHead': (2, 1), 'PIDHead': (2, 1, 2)}


class StubBackbone(nn.Module):
    """Returns uninitialized feature maps with these channel counts and strides."""

    def __init__(self, widths: list[int], strides: list[int], **_: object) -> None:
        super().__init__()
        self.levels = list(zip(widths, strides, strict=False))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        count, _, _, size = images.shape
        return tuple(torch.empty(count, c, -(-size // s), -(-size // s)) for c, s in self.levels)


def _infer_segmentor_stub(model: ConfigDict) -> dict:
    """The options of the `StubBackbone` that replaces a segmentor's backbone and neck."""
    if divisors := _BRANCH_DIVISORS.get(get_type_name(list_entries('', model.decode_head)[0][1])):
        return dict(widths=[model.decode_head.in_channels // k for k in divisors], strides=[8] * 3)
    width_by_index: dict[int, int] = {}
    for _, head in walk_config('', [model.decode_head, model.get('auxiliary_head')]):
        if 'in_channels' in head and 'num_classes' in head:
            widths = torch.tensor(head['in_channels']).flatten().tolist()
            indices = torch.tensor(head.get('in_index', -1)).flatten().tolist()
            indices = list(range(len(widths))) if len(indices) < len(widths) else indices
            width_by_index |= zip(indices, widths, strict=False)
    count = max([1, *(index + 1 for index in width_by_index)])
    widths = [width_by_index.get(k) or width_by_index.get(k - count, 1) for k in range(count)]
    return dict(widths=widths, strides=[4 << k for k in range(count)])


def _infer_detector_stub(model: ConfigDict) -> dict | None:
    """The options of a detector's `StubBackbone`, or None if the config does not imply them."""
    consumers = list_entries('', [model.get(x) for x in ('neck', 'panoptic_head', 'bbox_head')])
    consumer = consumers[0][1] if consumers else {}
    widths = consumer.get('in_channels')
    if 'num_feat_levels' in consumer:  # the stacks of HourglassNet
        return dict(widths=[widths] * consumer['num_feat_levels'], strides=[4] * 9)
    if not isinstance(widths, list | tuple):
        return None
    return dict(widths=widths, strides=[max(64 >> len(widths), 1) << k for k in range(9)])


def iter_model_configs(node: dict) -> Iterator[tuple[ConfigDict, int]]:
    """Candidate model configs with their image sizes, fastest first. None loads any weights."""
    model = copy_model_config(node)
    is_segmentor = 'decode_head' in model
    for key, inner_node in walk_config('', model):
        for name in inner_node.keys() & {'pretrained', 'teacher_ckpt'}:
            inner_node[name] = False if inner_node[name] is True else None
        initializers = list_entries('', inner_node.get('init_cfg'))
        if any(get_type_name(x).startswith('Pretrained') for _, x in initializers):
            inner_node['init_cfg'] = None
        if key.endswith('train_cfg.rpn_proposal'):
            inner_node['max_per_img'] = _PROPOSAL_COUNT
        if key == '.data_preprocessor':
            # A project's preprocessor may rely on its batch_augments to stack or cast the images.
            if resolve_package(inner_node, MODELS) in _STOCK_PACKAGES:
                inner_node.pop('batch_augments', None)
            if is_segmentor:
                inner_node.update(size=None, size_divisor=1)
    head_nodes = walk_config('', model.get('bbox_head'))
    default_size = _SEG_IMAGE_SIZE if is_segmentor else _DET_IMAGE_SIZE
    size = next((x['input_size'] for _, x in head_nodes if 'input_size' in x), default_size)
    infer_stub = _infer_segmentor_stub if is_segmentor else _infer_detector_stub
    if 'backbone' in model and (stub := infer_stub(model)):
        stub_model = ConfigDict(copy.deepcopy(model), backbone=dict(stub, type=StubBackbone))
        if is_segmentor:
            stub_model.neck = None
        yield stub_model, size
    yield copy.deepcopy(model), size
    yield model, _LARGE_IMAGE_SIZE


def build_model(model_cfg: ConfigDict, registry: Registry) -> BaseModel:
    """Only heads get gradients. Noise replaces the backbone's output, as it is untrained."""
    model = revert_sync_batchnorm(registry.build(model_cfg))
    for name, child in model.named_children():
        child.requires_grad_('head' in name)
        if name == 'backbone':
            child.register_forward_hook(lambda _, __, x: tree_map_only(Tensor, torch.randn_like, x))
            child.init_weights = lambda: None
    with suppress(Exception):  # a head may require pretrained weights
        model.init_weights()
    model.train()
    return model


def can_build_model(node: dict) -> bool:
    """Whether the fastest candidate config of the model `node` can be built."""
    try:
        MODELS.build(next(iter_model_configs(node))[0])
    except Exception:  # constructors raise every type of exception
        return False
    return True


def _has_stock_samples(loader: dict) -> bool:
    """Whether only stock datasets and transforms determine the samples of a dataloader."""
    for key, node in walk_config('', loader):
        if any(map(callable, node.get('pipeline') or ())):
            return False
        if 'type' in node and ('pipeline' in key or get_option_name(key) in _DATASET_OPTIONS):
            registry = TRANSFORMS if 'pipeline' in key else DATASETS
            if resolve_package(node, registry) not in _STOCK_PACKAGES:
                return False
    return True


class BatchGenerator:
    """Creates batches with the fields that a config's training pipeline provides.

    All fields are created if there is no LoadAnnotations, or if a dataset or a transform is not
    stock. In the second case `is_stock` is False, and real batches may differ in any way.
    """

    def __init__(self, cfg: Config, size: int) -> None:
        self.size = size
        loader = cfg.get('train_dataloader') or {}
        nodes = walk_config('', loader)
        self.transforms = [node for key, node in nodes if 'pipeline' in key and 'type' in node]
        self.is_stock = _has_stock_samples(loader)
        self.is_known = self.is_stock and bool(self._find_transforms('LoadAnnotations'))
        self.collate_cfg = loader.get('collate_fn')

    def _find_transforms(self, name: str) -> list[dict]:
        return [transform for transform in self.transforms if get_type_name(transform) == name]

    def _has_transform(self, name: str, flag: str = 'type') -> bool:
        return not self.is_known or any(x.get(flag) for x in self._find_transforms(name))

    def _get_box_type(self) -> str | None:
        """The pipeline's last box type, such as mmrotate's 'rbox', or None for a tensor."""
        box_type = 'hbox' if self.collate_cfg else None  # a collate_fn expects box objects
        for transform in self.transforms:
            converted_type = transform.get('box_type_mapping', {}).get('gt_bboxes')
            box_type = converted_type or transform.get('box_type') or box_type
        return box_type

    def _create_seg_sample(self, model: BaseModel, size: int, ignore: bool) -> 'SegDataSample':
        from mmseg.structures import SegDataSample

        heads = model.decode_head
        last_head = heads[-1] if isinstance(heads, nn.ModuleList) else heads
        ignore_index = getattr(last_head, 'ignore_index', 255) if ignore else None
        # A head with its own loss code may have more channels than there are classes.
        class_count = max(model.num_classes, 2) if get_head_spec(last_head).is_known else 2
        labels = _create_label_map(class_count, ignore_index, size)
        sample = SegDataSample(gt_sem_seg=PixelData(data=labels))
        if self._has_transform('GenerateEdge'):
            sample.gt_edge_map = PixelData(data=(labels != labels.roll(2, 2)).long())
        if self._has_transform('LoadDepthAnnotation'):
            sample.gt_depth_map = PixelData(data=1 + torch.rand(labels.shape))
        return sample

    def _create_det_sample(self, model: BaseModel, size: int, ignore: bool) -> 'DetDataSample':
        from mmdet.structures import DetDataSample
        from mmdet.structures.bbox import HorizontalBoxes
        from mmdet.structures.mask import BitmapMasks

        boxes = _BOXES.clone()
        if box_type := self._get_box_type():
            boxes = HorizontalBoxes(boxes).convert_to(box_type)
        instances = InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.int64))
        sample = DetDataSample(gt_instances=instances, ignored_instances=instances[:0])
        # Some assigners read masks if present, so a model that has no use for them gets none.
        has_mask_module = any('mask' in name for name, _ in model.named_modules())
        if has_mask_module and self._has_transform('LoadAnnotations', 'with_mask'):
            masks = torch.zeros(len(boxes), size, size, dtype=torch.uint8)
            for mask, (left, top, right, bottom) in zip(masks, _BOXES.long(), strict=True):
                mask[top + 9 : bottom, left + 9 : right] = 1
            instances.masks = BitmapMasks(masks.numpy(), size, size)
        if self._has_transform('LoadAnnotations', 'with_seg'):
            scale = next((x.get('scale_factor', 1) for x in self._find_transforms('SegRescale')), 1)
            labels = _create_label_map(2, 255 if ignore else None, round(size * scale))
            sample.gt_sem_seg = PixelData(sem_seg=labels)
        if self._has_transform('LoadProposals'):
            sample.proposals = InstanceData(bboxes=torch.cat([_BOXES + 4, _BOXES / 2]))
        return sample

    def _collate_samples(self, images: Tensor, samples: list) -> dict:
        """Apply the dataloader's `collate_fn`, which the preprocessors of mmyolo require.

        Masks are passed as tensors if the function rejects `BitmapMasks`, as mmyolo's does.
        """
        if not self.collate_cfg:
            return {'inputs': list(images), 'data_samples': samples}
        options = dict(self.collate_cfg)
        function = options.pop('type')
        collate = FUNCTIONS.get(function) if isinstance(function, str) else function
        items = [{'inputs': x, 'data_samples': y} for x, y in zip(images, samples, strict=True)]
        with suppress(TypeError):
            return collate(items, **options)
        for instances in (sample.gt_instances for sample in samples):
            instances.masks = instances.masks.to_tensor(torch.uint8, 'cpu')
        return collate(items, **options)

    def create_batch(self, model: BaseModel, model_cfg: dict, ignore: bool) -> dict:
        """The arguments of `model.forward` for two images, with ignored pixels if `ignore`."""
        size = self.size
        create = self._create_seg_sample if 'decode_head' in model_cfg else self._create_det_sample
        preprocessor_cfg = model_cfg.get('data_preprocessor') or {}
        in_channels = (model_cfg.get('backbone') or {}).get('in_channels', 3)
        channel_count = len(preprocessor_cfg.get('mean') or ()) or in_channels
        samples = [create(model, size, ignore) for _ in range(2)]
        shape_keys = 'img_shape', 'ori_shape', 'pad_shape', 'batch_input_shape'
        for sample in samples:
            sample.set_metainfo(dict.fromkeys(shape_keys, (size, size)))
            sample.set_metainfo({'scale_factor': (1.0, 1.0)})
        images = torch.randint(256, (2, channel_count, size, size), dtype=torch.uint8)
        if not preprocessor_cfg:
            return {'inputs': images.float(), 'data_samples': samples}
        return model.data_preprocessor(self._collate_samples(images, samples), True)


def _create_label_map(class_count: int, ignore_index: int | None, size: int) -> Tensor:
    """Vertical stripes that include the first and the last class, and an ignored corner."""
    stripes = torch.tensor([0, class_count - 1, 1, class_count // 2]) % class_count
    labels = stripes.repeat_interleave(size // 4).repeat(1, size, 1)
    if ignore_index is not None:
        labels[:, : size // 8, : size // 8] = ignore_index
    return labels
