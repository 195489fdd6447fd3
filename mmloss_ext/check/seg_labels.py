"""Compares the masks that a segmentor receives with the mask files and the classes."""

import inspect
import re
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image

from ..integration.stock import is_stock_class
from .config_tree import Entry, get_type_name, list_entries, walk_config
from .data_sources import DataSource, list_sources
from .label_validator import (
    LabelError,
    LabelValidator,
    format_size,
    format_values,
)
from .sample_loader import Sample, SampleLoader, build_dataset

_DEFAULT_IGNORE_INDEX = 255
_BINARY_MASK_HINT = 'If 255 is the foreground, save the masks with 0 and 1, as in (mask > 127).'
_BACKGROUND_NAME = re.compile(r'_*(back_?ground|bg|void|unlabell?ed)_*', re.IGNORECASE)
_ASPECT_RATIO_TOLERANCE = 0.02


def _find_labels(mask: np.ndarray) -> set[int]:
    if mask.dtype == np.uint8:
        return set(np.flatnonzero(np.bincount(mask.ravel())).tolist())
    return set(np.unique(mask).tolist())


def _read_file_labels(path: str) -> set[int]:
    """The values in a mask file. Empty if only the pipeline's decoder reads its format."""
    try:
        with Image.open(path) as image:
            if image.mode.startswith(('I', 'F')):
                return _find_labels(np.asarray(image))
            return _find_labels(np.asarray(image).astype(np.uint8))
    except (OSError, Image.DecompressionBombError):
        return set()


def _require_uint8_labels(path: str, labels: set[int]) -> None:
    """mmseg casts masks to uint8, which would turn label 256 into 0."""
    changed = [x for x in labels if x % 256 != _DEFAULT_IGNORE_INDEX and x not in range(256)]
    if changed:
        problem = f'{path} contains label {max(changed)}, but mmseg expects integers from 0 to 255.'
        raise LabelError(f'{problem} Save the masks with 8-bit class indices.')


def _has_background_class(classes: tuple[str, ...]) -> bool:
    return bool(classes and _BACKGROUND_NAME.fullmatch(str(classes[0])))


def _get_file_classes(source: DataSource) -> tuple[str, ...]:
    """The classes that the mask files encode, of which the config may select a subset."""
    return tuple(getattr(source.cls, 'METAINFO', {}).get('classes') or source.classes)


def _is_zero_reduced_by_default(source: DataSource) -> bool:
    """A custom class may have copied that default from a stock one, whose files differ."""
    parameter = inspect.signature(source.cls).parameters.get('reduce_zero_label')
    return is_stock_class(source.cls) and parameter is not None and parameter.default is True


@dataclass
class MaskValidator(LabelValidator):
    """`ignored_record` is the first that has an ignored pixel.

    `reduced_labels` are the values in the files that `reduced_source`, or another dataset of the
    split, loads with `reduce_zero_label=True`. `reduced_path` is such a file that contains 0.
    """

    seen_classes: set[int] = field(default_factory=set)
    mask_count: int = 0
    ignored_record: dict | None = None
    reduced_labels: set[int] = field(default_factory=set)
    reduced_source: DataSource | None = None
    reduced_path: str = ''

    @cached_property
    def heads(self) -> list[Entry]:
        model = {} if self.is_open_vocabulary else self.cfg.get('model') or {}
        heads = list_entries('model.decode_head', model.get('decode_head'))
        return [(key, head) for key, head in heads if isinstance(head.get('num_classes'), int)]

    @cached_property
    def metrics(self) -> list[Entry]:
        return list(walk_config('', self.cfg.get(f'{self.split}_evaluator')))

    @cached_property
    def ignored_labels(self) -> set[int]:
        consumers = self.heads[-1:] + self.metrics
        labels = {node.get('ignore_index', _DEFAULT_IGNORE_INDEX) for _, node in consumers}
        return labels or {_DEFAULT_IGNORE_INDEX}

    def list_class_counts(self, source: DataSource) -> list[tuple[str, int]]:
        if source.find_transform('LabelsToChannels'):
            return []
        counts = self.select_stock_class_counts(self.heads)
        # One channel separates two classes.
        return [(key, count) for key, count in counts if count != 1 or len(source.classes) > 2]

    def create_loader(self, source: DataSource) -> SampleLoader:
        if to_channels := source.find_transform('LabelsToChannels'):
            mask_count = len(to_channels['channels'])
            for key, head in self.heads:
                if (out_channels := head.get('out_channels') or head['num_classes']) != mask_count:
                    raise LabelError(
                        f'LabelsToChannels creates {mask_count} masks, but {key} has '
                        f'{out_channels} output channels. Set num_classes={mask_count}.'
                    )
        return SampleLoader(self.cfg, self.split, source, build_dataset(source), is_excerpt=False)

    def _get_class_count(self, source: DataSource) -> int:
        counts = self.select_stock_class_counts(self.heads[-1:])
        if counts and not source.find_transform('LabelsToChannels'):
            return max(counts[0][1], 2)
        return len(source.classes) or _DEFAULT_IGNORE_INDEX

    def check_sample(self, loader: SampleLoader, sample: Sample) -> None:
        source = loader.source
        labels: set[int] = set()
        if not sample.is_modified and sample.mask is not None:
            if not source.find_transform('LoadAnnotations'):  # such as a volume
                return
            labels = self._check_loaded_mask(source, sample, sample.mask)
            self._check_label_range(source, sample, labels, is_loaded=True)
        for output in sample.outputs:
            mask = output.gt_sem_seg.data if 'gt_sem_seg' in output else None
            if mask is None or mask.is_floating_point() or len(mask) > 1:
                continue
            output_labels = set(mask.unique().tolist())
            self._check_label_range(source, sample, output_labels, is_loaded=False)
            self._check_evaluated_size(sample, tuple(mask.shape[1:]), output.get('ori_shape'))
            if sample.is_modified:
                labels |= output_labels
        self.mask_count += bool(labels)
        self.seen_classes |= labels - self.ignored_labels
        if labels & self.ignored_labels and not self.ignored_record and not sample.is_modified:
            self.ignored_record = sample.record

    def _check_loaded_mask(self, source: DataSource, sample: Sample, mask: np.ndarray) -> set[int]:
        path = sample.record['seg_map_path']
        if mask.ndim > 2:
            problem = f'{path} has {mask.shape[-1]} channels, expected 1 channel of class indices.'
            raise LabelError(f'{problem} Save each mask as a greyscale or palette PNG.')
        self.check_orientation(source, sample, mask.shape, path)
        if self.split == 'train':
            self._check_alignment(sample, mask)
        file_labels = _read_file_labels(path)
        _require_uint8_labels(path, file_labels)
        if sample.record.get('reduce_zero_label') and not _is_zero_reduced_by_default(source):
            self.reduced_labels |= file_labels - self.ignored_labels
            if 0 in file_labels:
                self.reduced_source = source
                self.reduced_path = path
        return _find_labels(mask)

    def _check_alignment(self, sample: Sample, mask: np.ndarray) -> None:
        """A mask may have another resolution than its image, unless both are cropped or padded."""
        for name, image_shape, mask_shape in sample.transform_inputs:
            if len(image_shape) != 2 or len(mask_shape) != 2:
                continue
            is_misaligned = False
            if 'Crop' in name or 'Pad' in name:
                is_misaligned = np.abs(np.subtract(image_shape, mask_shape)).max() > 1
            elif name.startswith('Pack'):
                scales = np.divide(image_shape, mask_shape)
                is_misaligned = scales.max() / scales.min() > 1 + _ASPECT_RATIO_TOLERANCE
            if is_misaligned:
                raise LabelError(
                    f'{name} receives an image of {format_size(image_shape)} and a mask of '
                    f'{format_size(mask_shape)}: {sample.record["img_path"]} is '
                    f'{format_size(sample.image_shape)}, and {sample.record["seg_map_path"]} is '
                    f'{format_size(mask.shape)}. Save each mask at the size of its image, and put '
                    'LoadAnnotations before any resize.'
                )

    def _check_evaluated_size(self, sample: Sample, shape: tuple, ori_shape: tuple | None) -> None:
        """Predictions are resized to `ori_shape`."""
        has_iou_metric = any(get_type_name(node) == 'IoUMetric' for _, node in self.metrics)
        if has_iou_metric and ori_shape and shape != tuple(ori_shape[:2]):
            hint = 'Save each mask at the size of its image.'
            if sample.mask is not None and sample.mask.shape == tuple(ori_shape[:2]):
                hint = 'Move LoadAnnotations after the transforms that resize, crop or pad.'
            raise LabelError(
                f'{sample.record.get("seg_map_path")} reaches IoUMetric at {format_size(shape)}, '
                f'but the prediction has the size of the image, {format_size(ori_shape)}. {hint}'
            )

    def _check_label_range(
        self, source: DataSource, sample: Sample, labels: set[int], is_loaded: bool
    ) -> None:
        """`is_loaded` if `labels` are those before any augmentation and padding."""
        class_count = self._get_class_count(source)
        if not (invalid := sorted(labels - self.ignored_labels - set(range(class_count)))):
            return
        ignore_index = min(self.ignored_labels)
        hint = f'Remap the masks, or set ignore_index={invalid[0]} if it means unlabelled.'
        if not is_loaded and not sample.is_modified:
            hint = f'Set seg_pad_val={ignore_index} in the pipeline and the data preprocessor.'
        elif labels <= {0, _DEFAULT_IGNORE_INDEX}:
            hint = _BINARY_MASK_HINT
        elif invalid == [class_count] and not sample.record.get('reduce_zero_label'):
            hint += f' If it is a class, add a name and set num_classes={class_count + 1}.'
            if not _has_background_class(source.classes):
                hint += (
                    f' If 0 means unlabelled and classes names 1 to {class_count}, set '
                    'reduce_zero_label=True in every dataset.'
                )
        elif len(invalid) > 1:
            hint = (
                'If these are classes, list all in classes and set num_classes. Otherwise remap '
                'the masks, and save them without interpolation or JPEG compression.'
            )
        verb = 'contains' if is_loaded else 'reaches the model with'
        raise LabelError(
            f'{sample.record.get("seg_map_path", "a mask")} {verb} label '
            f'{format_values(invalid, 5)}, expected 0 to {class_count - 1} or '
            f'ignore_index={ignore_index}. {hint}'
        )

    def _describe_single_class(self) -> str | None:
        """Mostly ignored masks, such as scribbles, are valid if one has a class other than 0."""
        if not self.ignored_record or self.seen_classes - {0}:
            return None
        ignore_index = min(self.ignored_labels)
        hint = 'Set ignore_index to a value that is not a class.'
        if ignore_index == _DEFAULT_IGNORE_INDEX:
            hint = _BINARY_MASK_HINT
        if self.ignored_record.get('reduce_zero_label'):
            hint = f'Set reduce_zero_label=False: True ignores label 0 and maps 1 to 0. {hint}'
        labels = f'0 and {ignore_index}' if self.seen_classes else ignore_index
        return (
            f'all {self.mask_count} masks read, such as {self.ignored_record["seg_map_path"]}, '
            f'contain only {labels}, and ignore_index={ignore_index}. Expected at least 2 '
            f'classes. {hint}'
        )

    def _describe_class_shift(self) -> str | None:
        """With `reduce_zero_label=True`, N classes need the values 1 to N in the files."""
        classes = _get_file_classes(self.reduced_source) if self.reduced_source else ()
        if len(classes) < 2 or max(self.reduced_labels) >= len(classes):
            return None
        if len(self.reduced_labels) < len(classes) and not _has_background_class(classes):
            return None
        return (
            f'reduce_zero_label=True shifts every class: the masks, such as {self.reduced_path}, '
            f'contain 0 to {max(self.reduced_labels)} for {len(classes)} classes, so label 0 is '
            f'ignored, label 1 becomes {classes[0]!r}, and {classes[-1]!r} never occurs. Set '
            'reduce_zero_label=False. If 0 means unlabelled and has a name in classes, you can '
            'instead remove that name and lower num_classes by 1.'
        )

    def _may_lack_last_class(self) -> bool:
        """An evaluation split may, if it is loaded like the training split."""
        if self.split == 'train' or not self.reduced_source:
            return False
        if _has_background_class(_get_file_classes(self.reduced_source)):
            return False
        datasets = [source.lazy_dataset for source in list_sources(self.cfg, 'train')]
        return all(getattr(dataset, 'reduce_zero_label', True) for dataset in datasets)

    def needs_more_samples(self) -> bool:
        return bool(self._describe_single_class() or self._describe_class_shift())

    def check_split(self, loaders: list[SampleLoader], is_complete: bool) -> None:
        if message := self._describe_single_class():
            raise LabelError(message)
        if message := self._describe_class_shift():
            if not self._may_lack_last_class():
                raise LabelError(message)
            self.warnings.append(message)
        elif is_complete and self.mask_count and not any(x.is_modified for x in loaders):
            classes = enumerate(loaders[0].source.classes)
            present_labels = self.seen_classes | self.ignored_labels
            self.warn_about_absent_classes([x for i, x in classes if i not in present_labels])
