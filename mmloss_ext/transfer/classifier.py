"""A patch classifier with a frozen backbone and two adaptation layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..core.checks import check_choice, check_count, check_flag, check_number
from .patches import UNKNOWN, GroundTruthBoxes, PatchRule, compute_area, compute_image_labels

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample

_IMAGENET_PREPROCESSOR = dict(
    type='DetDataPreprocessor',
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    bgr_to_rgb=True,
)
_PIXELS_PER_CHUNK = 64 * 224 * 224  # bounds the backbone's memory for any patch count

Crop = tuple[Tensor, list[int]]  # an image and a window in it


def _list_crops(image: Tensor, windows: Tensor) -> list[Crop]:
    return [(image, window) for window in windows.tolist()]


class PatchClassifier(BaseModel):
    """Classifies patches and images with a frozen backbone and two trained adaptation layers.

    Args:
        backbone: Config of an mmdet backbone. Its last feature map is averaged over each patch.
        in_channels: Channel count of that feature map.
        num_classes: Class count, without the background.
        hidden_channels: Output size of the first adaptation layer.
        patch_size: Each patch is resized to this side length.
        patches: The arguments of `PatchRule`.
        background_fraction: Probability that a background patch is used in a training step.
        loss_cls: A classification loss. By default `ClsCrossEntropyLoss`.
        power: An image's score is the mean of its patches' scores to this power.
        freeze_backbone: Freeze the backbone's weights and BatchNorm statistics.
        data_preprocessor: By default, RGB with ImageNet's mean and standard deviation.
    """

    def __init__(
        self,
        backbone: dict,
        in_channels: int,
        num_classes: int,
        hidden_channels: int = 2048,
        patch_size: int = 224,
        patches: dict | None = None,
        background_fraction: float = 0.1,
        loss_cls: dict | None = None,
        power: float = 5,
        freeze_backbone: bool = True,
        data_preprocessor: dict | None = None,
        init_cfg: dict | None = None,
    ) -> None:
        from mmdet.registry import MODELS  # importing it registers this class

        super().__init__(MODELS.build(data_preprocessor or _IMAGENET_PREPROCESSOR), init_cfg)
        check_count('in_channels', in_channels, 1)
        check_count('num_classes', num_classes, 1)
        check_count('hidden_channels', hidden_channels, 1)
        check_count('patch_size', patch_size, 1)
        check_number('background_fraction', background_fraction, 0, 1)
        check_number('power', power, exclusive_low=True)
        check_flag('freeze_backbone', freeze_backbone)
        self.num_classes = num_classes
        self.patch_size = patch_size
        self.rule = PatchRule(**patches or {})
        self.background_fraction = background_fraction
        self.power = power
        self.freeze_backbone = freeze_backbone
        self.backbone = MODELS.build(backbone)
        if freeze_backbone:
            self.backbone.requires_grad_(False)
        self.loss_cls = MODELS.build(loss_cls or dict(type='ClsCrossEntropyLoss'))
        self.use_sigmoid = getattr(self.loss_cls, 'use_sigmoid', False)
        self.fc_a = nn.Linear(in_channels, hidden_channels)
        self.fc_b = nn.Linear(hidden_channels, num_classes if self.use_sigmoid else num_classes + 1)
        self.train()

    def train(self, mode: bool = True) -> 'PatchClassifier':
        super().train(mode)
        if self.freeze_backbone:
            self.backbone.eval()
        return self

    def forward(self, inputs: Tensor, data_samples: Sequence = (), mode: str = 'tensor') -> object:
        """With mode='tensor', `inputs` holds patches and the result is their logits."""
        check_choice('mode', mode, ('loss', 'predict', 'tensor'))
        if mode == 'tensor':
            return self._classify_patches(inputs)
        return (self.loss if mode == 'loss' else self.predict)(inputs, data_samples)

    def loss(self, images: Tensor, samples: Sequence['DetDataSample']) -> dict[str, Tensor]:
        crops, kept_labels = [], []
        for image, sample in zip(images, samples, strict=True):
            windows = self.rule.generate_windows(*sample.img_shape[:2])
            labels = self.rule.assign_labels(windows, self._read_boxes(sample), self.num_classes)
            sampled = torch.rand(len(labels)) < self.background_fraction
            keep = torch.where(labels == self.num_classes, sampled, labels != UNKNOWN)
            crops += _list_crops(image, windows[keep])
            kept_labels.append(labels[keep])
        labels = torch.cat(kept_labels)
        if crops:
            loss = self.loss_cls(self._classify_crops(crops), labels.to(images.device))
        else:  # DDP requires a gradient for every parameter on every rank
            loss = self._classify_crops(_list_crops(image, windows[:1])).sum() * 0
        return dict(loss_cls=loss, object_patches=(labels != self.num_classes).sum().float())

    def predict(self, images: Tensor, samples: Sequence['DetDataSample']) -> Sequence:
        """Add `pred_patches` and `pred_image_scores`, and their labels if a sample has boxes.

        The scores are float64: in float32, powers of small scores would underflow and tie.
        """
        for image, sample in zip(images, samples, strict=True):
            windows = self.rule.generate_windows(*sample.img_shape[:2])
            logits = self._classify_crops(_list_crops(image, windows)).cpu().double()
            scores = logits.sigmoid() if self.use_sigmoid else logits.softmax(1)[:, :-1]
            scale = torch.tensor(sample.get('scale_factor', (1, 1)), dtype=torch.float64).repeat(2)
            sample.pred_patches = InstanceData(bboxes=(windows / scale).float(), scores=scores)
            sample.pred_image_scores = scores.pow(self.power).mean(0)
            if 'bboxes' in sample.get('gt_instances', ()):
                objects = self._read_boxes(sample, scale)  # test pipelines do not resize boxes
                sample.gt_patch_labels = self.rule.assign_labels(windows, objects, self.num_classes)
                sample.gt_image_labels = compute_image_labels(objects, self.num_classes)
        return samples

    def _read_boxes(self, sample: 'DetDataSample', scale: Tensor | float = 1) -> GroundTruthBoxes:
        if 'bboxes' not in sample.get('gt_instances', ()):
            raise ValueError('gt_instances has no bboxes. Add LoadAnnotations to the pipeline.')
        groups = [sample.gt_instances]
        if 'bboxes' in sample.get('ignored_instances', ()):
            groups.append(sample.ignored_instances)
        labels = torch.cat([group.labels for group in groups]).cpu()
        if len(invalid := labels[(labels < 0) | (labels >= self.num_classes)]):
            raise ValueError(
                f'{sample.get("img_path", "An image")} has a box with label {invalid[0]}, but '
                f"num_classes={self.num_classes}. Set it to the dataset's class count."
            )
        height, width = sample.img_shape[:2]
        boxes = torch.cat([group.bboxes for group in groups]).cpu().double() * scale
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height, width, height]))
        is_ignored = torch.arange(len(labels)) >= len(sample.gt_instances)
        return GroundTruthBoxes(boxes, labels, is_ignored | ~(compute_area(boxes) > 0))

    def _resize_crop(self, image: Tensor, window: list[int]) -> Tensor:
        left, top, right, bottom = window
        patch = image[None, :, top:bottom, left:right]
        return interpolate(patch, self.patch_size, mode='bilinear', antialias=True)

    def _classify_crops(self, crops: list[Crop]) -> Tensor:
        chunk_size = max(_PIXELS_PER_CHUNK // self.patch_size**2, 1)
        if self.backbone.training:  # BatchNorm statistics must cover the whole batch
            chunk_size = len(crops)
        chunks = (crops[start : start + chunk_size] for start in range(0, len(crops), chunk_size))
        batches = (torch.cat([self._resize_crop(*crop) for crop in chunk]) for chunk in chunks)
        return torch.cat([self._classify_patches(patches) for patches in batches])

    def _classify_patches(self, patches: Tensor) -> Tensor:
        maps = self.backbone(patches)
        features = (maps if isinstance(maps, Tensor) else maps[-1]).mean((2, 3))
        if (channels := features.shape[1]) != self.fc_a.in_features:
            raise ValueError(
                f"in_channels={self.fc_a.in_features}, but the backbone's last feature map has "
                f'{channels} channels. Set in_channels={channels}.'
            )
        return self.fc_b(self.fc_a(features).relu())
