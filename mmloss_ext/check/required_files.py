"""Determines the files that the datasets and metrics of a config would read."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import NamedTuple

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.fileio import list_dir_or_file

from . import data_sources
from .data_sources import DataSource
from .split_lists import read_split_list

_COCO_FILE_NAME = re.compile(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)*")')


class RequiredPath(NamedTuple):
    """A file, or a directory that must contain at least one of the files that a dataset reads.

    `pattern` describes those files in messages, and `root` is the dataset's `data_root`.
    `iter_names` yields the files that the dataset expects in the directory, and `key` is the
    config key of the dataset or the metric.
    """

    path: Path
    pattern: str = ''
    is_satisfied_by: Callable[[Path], bool] = os.path.exists
    root: Path | None = None
    iter_names: Callable[[], Iterable[str]] = tuple
    key: str = ''

    def __str__(self) -> str:
        return str(self.path / self.pattern)


def _require_any_file(path: Path, suffix: str, iter_stems: Callable[[], Iterator]) -> RequiredPath:
    """One file is sufficient: a partial dataset may load, and a full scan would be slow."""

    def iter_names() -> Iterator[str]:
        return (stem + suffix for stem in iter_stems())

    def has_any_file(directory: Path) -> bool:
        exists = (os.path.isfile(directory / name) for name in iter_names())
        first = next(exists, None)
        return os.path.isdir(directory) if first is None else first or any(exists)

    return RequiredPath(path, f'*{suffix}', has_any_file, iter_names=iter_names)


def _iter_listed_stems(ann_file: str) -> Iterator[str]:
    if Path(ann_file).is_file():
        yield from map(str.strip, read_split_list(ann_file))


def _iter_file_stems(directory: Path, suffix: str) -> Iterator[str]:
    if os.path.isdir(directory):
        for name in list_dir_or_file(str(directory), list_dir=False, suffix=suffix, recursive=True):
            yield name.removesuffix(suffix)


def _iter_coco_file_names(path: Path) -> Iterator[str]:
    """Parsing COCO's 450 MB would take many seconds, and the first name usually suffices."""
    if path.is_file() and path.stat().st_size:
        with path.open('rb') as file, mmap(file.fileno(), 0, access=ACCESS_READ) as text:
            offset = 0
            while match := _COCO_FILE_NAME.search(text, offset):
                offset = match.end()
                yield json.loads(match[1])


def _iter_segmentation_paths(dataset: BaseDataset) -> Iterator[RequiredPath]:
    directory = Path(dataset.data_prefix.get('img_path', ''))
    suffix = dataset.img_suffix
    if dataset.ann_file and not Path(dataset.ann_file).is_dir():
        iter_stems = partial(_iter_listed_stems, dataset.ann_file)
        yield _require_any_file(directory, suffix, iter_stems)
    else:
        iter_stems = partial(_iter_file_stems, directory, suffix)
        yield RequiredPath(directory, f'*{suffix}', lambda x: any(_iter_file_stems(x, suffix)))
    if (label_directory := dataset.data_prefix.get('seg_map_path')) is not None:
        yield _require_any_file(Path(label_directory), dataset.seg_map_suffix, iter_stems)


def _iter_voc_paths(dataset: BaseDataset) -> Iterator[RequiredPath]:
    iter_stems = partial(_iter_listed_stems, dataset.ann_file)
    for directory, suffix in (dataset.img_subdir, '.jpg'), (dataset.ann_subdir, '.xml'):
        yield _require_any_file(Path(dataset.sub_data_root, directory), suffix, iter_stems)


def _iter_coco_paths(dataset: BaseDataset) -> Iterator[RequiredPath]:
    if 'img' in dataset.data_prefix:
        iter_names = partial(_iter_coco_file_names, Path(dataset.ann_file))
        yield _require_any_file(Path(dataset.data_prefix['img']), '', iter_names)


_LAYOUTS = {
    data_sources.SEGMENTATION_LAYOUT: _iter_segmentation_paths,
    data_sources.VOC_LAYOUT: _iter_voc_paths,
    data_sources.COCO_LAYOUT: _iter_coco_paths,
}


def _list_dataset_paths(source: DataSource) -> list[RequiredPath]:
    dataset = source.lazy_dataset
    if dataset is None or not source.has_stock_loading:
        return []
    paths = [RequiredPath(Path(dataset.ann_file))] if dataset.ann_file else []
    # With another image loader, the paths may be database keys.
    if source.layout and source.find_transform('LoadImageFromFile'):
        directories = list(_LAYOUTS[source.layout](dataset))
        has_labels = source.layout.startswith('mmdet.') or source.find_transform('LoadAnnotations')
        paths += directories if has_labels else directories[:1]  # the first has the images
    root = Path(dataset.data_root) if dataset.data_root else None
    return [path._replace(root=root) for path in paths]


def list_required_paths(cfg: Config, split: str) -> list[RequiredPath]:
    if not cfg.get(f'{split}_dataloader'):
        return []
    paths = [
        path._replace(key=f'{split}_dataloader')
        for source in data_sources.list_sources(cfg, split)
        for path in _list_dataset_paths(source)
    ]
    for _, metric in data_sources.list_coco_metrics(cfg, split):
        paths.append(RequiredPath(Path(metric['ann_file']), key=f'{split}_evaluator'))
    return paths
