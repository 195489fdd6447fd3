"""The base class and the helpers of the label checks of both tasks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import MODELS
from PIL import Image

from .config_tree import Entry, resolve_package
from .data_sources import STOCK_PACKAGES, DataSource

if TYPE_CHECKING:
    from .sample_loader import Sample, SampleLoader

_EXIF_ORIENTATION_TAG = 0x0112
_FLIPPING_ORIENTATIONS = 2, 3, 4
_TRANSPOSING_ORIENTATIONS = 5, 6, 7, 8
_ORIENTATION_HINT = (
    "If the labels are for the stored pixels, set color_type='color_ignore_orientation' in "
    'LoadImageFromFile, in every pipeline.'
)


class LabelError(Exception):
    """An invalid label. The message names the file and the fix."""


class CustomCodeError(Exception):
    """Third-party code raised an exception, possibly because no Runner exists yet."""


@dataclass
class LabelValidator(ABC):
    """Compares the samples of one split with its files, and accumulates statistics across them."""

    cfg: Config
    split: str
    read_all: bool
    warnings: list[str] = field(default_factory=list)
    has_orientation_warning: bool = False

    @abstractmethod
    def create_loader(self, source: DataSource) -> 'SampleLoader':
        """Build the dataset. Raises LabelError if it misreads its annotation file."""

    @abstractmethod
    def check_sample(self, loader: 'SampleLoader', sample: 'Sample') -> None:
        """Raise LabelError if this sample alone is invalid."""

    @abstractmethod
    def list_class_counts(self, source: DataSource) -> list[tuple[str, int]]:
        """The key and the value of each model option that must equal the number of classes."""

    @abstractmethod
    def check_split(self, loaders: list['SampleLoader'], is_complete: bool) -> None:
        """Validate the statistics of all samples read. `is_complete` if none was skipped."""

    def needs_more_samples(self) -> bool:
        """Whether the samples read so far suggest an error that a further one could refute."""
        return False

    @property
    def is_open_vocabulary(self) -> bool:
        """Whether the model reads class names as text, so that its classes are not fixed."""
        return bool({'language_model', 'text_encoder'} & set(self.cfg.get('model') or {}))

    def select_stock_class_counts(self, heads: list[Entry]) -> list[tuple[str, int]]:
        """A third-party head may have further channels, such as those of a class hierarchy."""
        scope = {'_scope_': (self.cfg.get('model') or {}).get('_scope_')}
        return [
            (f'{key}.num_classes', head['num_classes'])
            for key, head in heads
            if 'type' not in head or resolve_package({**scope, **head}, MODELS) in STOCK_PACKAGES
        ]

    def check_orientation(
        self, source: DataSource, sample: 'Sample', label_shape: tuple, label_file: str
    ) -> None:
        """Raise LabelError if the labels are for the image before its EXIF rotation.

        If the rotation keeps the image's size, the labels may be for either, so it only warns.
        """
        shape = sample.image_shape
        path = sample.record.get('img_path')
        if not path or label_shape not in (shape, shape[::-1]):
            return
        orientation = _read_orientation(path)
        is_transposed = orientation in _TRANSPOSING_ORIENTATIONS
        if is_transposed and shape != label_shape:
            raise LabelError(
                f'{path} loads as {format_size(shape)} because of its EXIF orientation '
                f'{orientation}, but the width and height in {label_file} are '
                f'{format_size(label_shape)}. {_ORIENTATION_HINT} Otherwise correct the size in '
                'that file.'
            )
        keeps_size = (
            shape[0] == shape[1] if is_transposed else orientation in _FLIPPING_ORIENTATIONS
        )
        image_loader = source.find_transform('LoadImageFromFile')
        is_applied = image_loader and image_loader.get('color_type', 'color') in (
            'color',
            'grayscale',
        )
        if keeps_size and is_applied and not self.has_orientation_warning:
            self.has_orientation_warning = True
            self.warnings.append(
                f'{path} loads rotated or mirrored because of its EXIF orientation {orientation}, '
                f'but its labels in {label_file} do not. {_ORIENTATION_HINT} Otherwise save the '
                'images as they are displayed, without that tag.'
            )

    def warn_about_absent_classes(self, names: list[str]) -> None:
        if names and self.split == 'train':
            self.warnings.append(
                f'{len(names)} of the classes never occur in the training labels: '
                f'{format_values(names, 8)}; add examples, or correct classes in metainfo.'
            )


def format_values(values: Sequence, max_count: int) -> str:
    text = ', '.join(map(str, values[:max_count]))
    return f'{text}, ...' if len(values) > max_count else text


def format_size(shape: Sequence[float]) -> str:
    """Width x height, from an array's shape."""
    return f'{shape[1]}x{shape[0]}'


def list_records(dataset: BaseDataset) -> list[dict]:
    """The parsed annotations of each image. Empty if serialized, or in a custom format."""
    return dataset.data_list if isinstance(dataset, BaseDataset) else []


def describe_separator_error(path: str) -> str | None:
    if '\\' not in path or os.sep == '\\':
        return None
    return (
        f'The path {path} has backslashes, which separate directories only on Windows. In the '
        'annotation file, write each file_name or list entry with "/", relative to data_prefix.'
    )


def describe_missing_file(path: str, ann_file: str) -> str:
    hint = f'correct its entry in {ann_file}' if os.path.isfile(ann_file) else 'remove its image'
    return describe_separator_error(path) or f'File {path!r} is missing. Add it, or {hint}.'


def _read_orientation(path: str) -> int | None:
    try:
        with Image.open(path) as image:
            if image.format == 'PNG' and 'exif' not in image.info:
                return None  # `getexif` would decode the image
            return image.getexif().get(_EXIF_ORIENTATION_TAG)
    except (OSError, Image.DecompressionBombError):  # only the pipeline's decoder reads it
        return None
