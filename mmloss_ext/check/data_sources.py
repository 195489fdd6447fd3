"""Finds the datasets inside a config's dataset wrappers, without reading their files."""

import os
from contextlib import suppress
from dataclasses import dataclass

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, TRANSFORMS

from ..integration.stock import is_stock_class, is_stock_instance
from ..runs.datasets import LeafDataset, iter_leaf_datasets
from .config_tree import (
    Entry,
    get_package_name,
    get_type_name,
    resolve_class,
    resolve_package,
    walk_config,
)
from .head_builder import use_scope

STOCK_PACKAGES = 'mmseg', 'mmdet', 'mmcv', 'mmengine', 'mmloss_ext'
SEGMENTATION_LAYOUT = 'mmseg.BaseSegDataset'
VOC_LAYOUT = 'mmdet.XMLDataset'
COCO_LAYOUT = 'mmdet.CocoDataset'


@dataclass
class DataSource:
    """A dataset that wraps no other, such as one part of a concatenation.

    `node` is its config, at the dotted `key`. `wrappers` are the configs of the dataset wrappers
    around it that have a pipeline, innermost first. `scope` is the `_scope_` that applies to it.
    `lazy_dataset` has its paths and classes, but no samples. It is None if the class has custom
    loading code, or rejects its options.
    """

    key: str
    node: dict
    cls: type
    wrappers: tuple[dict, ...]
    scope: str | None
    lazy_dataset: BaseDataset | None

    @property
    def layout(self) -> str | None:
        """The stock class whose file layout it uses, or None if that is unknown."""
        return None if self.lazy_dataset is None else _get_layout(self.cls)

    @property
    def has_stock_loading(self) -> bool:
        return _has_stock_loading(self.cls)

    @property
    def has_coco_file(self) -> bool:
        is_coco = is_stock_instance(self.lazy_dataset, 'mmdet.datasets.CocoDataset')
        return is_coco and (self.has_stock_loading or self.layout == COCO_LAYOUT)

    @property
    def ann_file(self) -> str:
        if self.lazy_dataset is not None:
            return str(self.lazy_dataset.ann_file or '')
        parts = self.node.get('data_root'), self.node.get('ann_file')
        return os.path.join(*(str(part or '') for part in parts))

    @property
    def classes(self) -> tuple[str, ...]:
        """Empty if they are unknown before the dataset is loaded."""
        if self.lazy_dataset is None:
            return ()
        return tuple(self.lazy_dataset._metainfo.get('classes') or ())

    def list_transforms(self) -> list[dict]:
        """The configs of its transforms and of its wrappers' transforms, nested ones included."""
        nodes = walk_config('', [node.get('pipeline') for node in (self.node, *self.wrappers)])
        return [node for _, node in nodes if 'type' in node]

    def find_transform(self, name: str) -> dict | None:
        return next((x for x in self.list_transforms() if get_type_name(x) == name), None)


def is_third_party_transform(node: dict) -> bool:
    return resolve_package(node, TRANSFORMS) not in STOCK_PACKAGES


def _get_layout(cls: type) -> str | None:
    for base in cls.__mro__:
        if {'load_data_list', 'parse_data_info', 'get_data_info'} & vars(base).keys():
            name = f'{get_package_name(base)}.{base.__name__}'
            return name if name in (SEGMENTATION_LAYOUT, VOC_LAYOUT, COCO_LAYOUT) else None
    return None


def _has_stock_loading(cls: type) -> bool:
    """Whether `cls` overrides no method of its first stock base class except `__init__`."""
    for base in cls.__mro__:
        if is_stock_class(base):
            return True
        if any(callable(value) and name != '__init__' for name, value in vars(base).items()):
            break
    return False


def _is_remote_option(name: str, value: object) -> bool:
    if name in ('backend_args', 'file_client_args'):
        return bool(value) and value not in ({'backend': 'local'}, {'backend': 'disk'})
    return isinstance(value, str) and '://' in value


def is_remote(node: dict) -> bool:
    return any(
        _is_remote_option(name, value)
        for key, inner_node in walk_config('', node)
        if '.metainfo' not in key
        for name, value in inner_node.items()
    )


def _build_lazy_dataset(cls: type[BaseDataset], node: dict) -> BaseDataset | None:
    if not _has_stock_loading(cls) and not _get_layout(cls):
        return None
    options = {name: value for name, value in node.items() if name not in ('type', '_scope_')}
    dataset = object.__new__(cls)
    with suppress(Exception):  # some constructors end by asserting that a directory exists
        dataset.__init__(**options | {'pipeline': [], 'lazy_init': True, 'serialize_data': False})
    return dataset if hasattr(dataset, 'pipeline') else None


def _create_source(leaf: LeafDataset) -> DataSource | None:
    """None if a class is unregistered, or if a wrapper has custom code."""
    scope = None
    for node in *reversed(leaf.wrappers), leaf.config:
        scope = node.get('_scope_', scope)
        with use_scope(scope):
            cls = resolve_class(node, DATASETS)
        if cls is None:
            return None
        if node is leaf.config:
            wrappers = tuple(wrapper for wrapper in leaf.wrappers if wrapper.get('pipeline'))
            return DataSource(leaf.key, node, cls, wrappers, scope, _build_lazy_dataset(cls, node))
        if not _has_stock_loading(cls):
            break
    return None


def list_sources(cfg: Config, split: str) -> list[DataSource]:
    """The datasets of `split`, except remote ones and those in a third-party wrapper."""
    loader = cfg.get(f'{split}_dataloader')
    node = loader.get('dataset') if isinstance(loader, dict) else None
    if not isinstance(node, dict) or is_remote(node):
        return []
    leaves = iter_leaf_datasets(node, f'{split}_dataloader.dataset')
    return [source for leaf in leaves if (source := _create_source(leaf))]


def list_coco_metrics(cfg: Config, split: str) -> list[Entry]:
    """The `CocoMetric`s of `split` that read a local annotation file."""
    return [
        (key, node)
        for key, node in walk_config(f'{split}_evaluator', cfg.get(f'{split}_evaluator'))
        if get_type_name(node) == 'CocoMetric' and node.get('ann_file') and not is_remote(node)
    ]
