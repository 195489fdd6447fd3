"""Loads samples as a run would: through the dataset, its wrappers and the data preprocessor."""

import copy
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from mmengine.config import Config
from mmengine.dataset import BaseDataset, Compose, pseudo_collate
from mmengine.registry import DATASETS, MODELS
from mmengine.structures import BaseDataElement
from torch import nn

from ..runs.datasets import list_wrapped_datasets
from .config_tree import get_package_name
from .data_sources import STOCK_PACKAGES, DataSource
from .head_builder import use_scope
from .label_validator import CustomCodeError, LabelError, describe_missing_file

_MIXING_TRANSFORMS = 'RandomMosaic', 'Mosaic', 'MixUp', 'CopyPaste'
_LABEL_KEYS = (
    'instances', 'gt_bboxes', 'gt_bboxes_labels', 'gt_seg_map', 'seg_map_path', 'label_map',
    'reduce_zero_label', 'data_samples',
)  # fmt: skip


class TransformInput(NamedTuple):
    """The (height, width) of the image and the mask that a transform received, or ()."""

    transform_name: str
    image_shape: tuple[int, ...]
    mask_shape: tuple[int, ...]


@dataclass
class Sample:
    """What happened to one image.

    `record` is the dataset's parsed annotation. `image_shape` and `mask` are as first loaded.
    `is_modified` is whether third-party code changed the labels or the image's shape, or may have.
    `outputs` are the data samples that the model receives: none if a transform dropped the image.
    """

    record: dict = field(default_factory=dict)
    image_shape: tuple[int, ...] = ()
    mask: np.ndarray | None = None
    transform_inputs: list[TransformInput] = field(default_factory=list)
    is_modified: bool = False
    is_dropped: bool = False
    outputs: list[BaseDataElement] = field(default_factory=list)


class _PipelineStoppedError(Exception):
    """Keeps the dataset from loading another image in place of this one."""


def _is_third_party(component: object) -> bool:
    """Whether a transform or a module, or a transform inside it, is from another package."""
    if isinstance(component, list | tuple):
        return any(map(_is_third_party, component))
    branches = list(getattr(component, 'branch_pipelines', {}).values())
    children = [getattr(component, 'transforms', None) or [], branches]
    return get_package_name(type(component)) not in STOCK_PACKAGES or _is_third_party(children)


def _get_shape(results: dict, key: str) -> tuple[int, ...]:
    return tuple(getattr(results.get(key), 'shape', ())[:2])


def _serialize_labels(results: dict) -> bytes:
    return pickle.dumps([_get_shape(results, 'img'), *map(results.get, _LABEL_KEYS)])


def _get_remedy(error: Exception) -> str:
    if isinstance(error, KeyError) and error.args == ('mask',):
        return (
            "An object has an empty or no 'segmentation', which with_mask=True requires. Give "
            'each object a polygon or an RLE, or train a model without masks.'
        )
    if isinstance(error, KeyError) and error.args == ('seg_map_path',):
        return 'LoadAnnotations requires masks. Add seg_map_path to data_prefix.'
    if isinstance(error, AssertionError) and 'reduce_zero_label' in str(error):
        return 'Set reduce_zero_label only on the dataset.'
    if isinstance(error, ImportError) or 'not installed' in str(error):
        return 'Install the package.'
    if 'meta information' in str(error):
        return 'Give all parts the same metainfo, or list the differing keys in ignore_keys.'
    return 'Correct the file or the options.'


@contextmanager
def _explain_errors(describe_action: Callable[[], str], ann_file: str = '') -> Iterator[None]:
    """Convert any exception to LabelError, or to CustomCodeError if third-party code raised it."""
    try:
        yield
    except Exception as error:  # datasets, transforms and decoders raise all types
        if isinstance(error, FileNotFoundError) and error.filename:
            raise LabelError(describe_missing_file(str(error.filename), ann_file)) from error
        problem = f'{describe_action()}: {type(error).__name__}: {str(error).strip()[:300]}'
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in frames:
            instance = frame.f_locals.get('self')
            is_component = callable(instance) or isinstance(instance, BaseDataset)
            package = frame.f_globals.get('__name__', '').partition('.')[0]
            if is_component and package not in (*STOCK_PACKAGES, 'torch', 'contextlib'):
                raise CustomCodeError(problem) from error
        raise LabelError(f'{problem.rstrip(".")}. {_get_remedy(error)}') from error


def _as_config(dataset: object) -> dict:
    """A config that builds to `dataset`. Some wrappers accept no instance."""
    return {'type': lambda: dataset}


def build_dataset(source: DataSource, ann_file: str | None = None) -> BaseDataset:
    """Build the dataset of `source`, on `ann_file` instead of its own if that is given."""
    node = copy.deepcopy(dict(source.node))
    if source.lazy_dataset is not None:
        node['serialize_data'] = False  # it takes time, and fails on an empty dataset
    if ann_file:
        node['ann_file'] = ann_file
    action = f'{source.cls.__name__} fails to load {source.ann_file or "its data"}'
    with use_scope(source.scope), _explain_errors(lambda: action, source.ann_file):
        dataset = DATASETS.build(node)
        if isinstance(dataset, BaseDataset):
            dataset.full_init()
    return dataset


def build_wrappers(key: str, node: dict, datasets: dict[str, BaseDataset]) -> None:
    """Build the wrappers of the config `node` around `datasets`, which are by config key."""

    def substitute(key: str, node: dict) -> dict:
        if key in datasets:
            return _as_config(datasets[key])
        children = [substitute(*entry) for entry in list_wrapped_datasets(key, node)]
        inner = {'datasets': children} if 'datasets' in node else {'dataset': children[0]}
        return copy.deepcopy(dict(node)) | inner

    with _explain_errors(lambda: 'a dataset wrapper cannot be built'):
        DATASETS.build(substitute(key, node))


def _build_preprocessor(cfg: Config) -> nn.Module | None:
    model = cfg.get('model') or {}
    node = model.get('data_preprocessor') or cfg.get('data_preprocessor')
    if not isinstance(node, dict) or 'type' not in node:
        return None
    # Batch augmentations keep the labels, and may read the step or synchronize across ranks.
    options = {name: value for name, value in node.items() if name != 'batch_augments'}
    with use_scope(model.get('_scope_')):
        return MODELS.build(copy.deepcopy(options))


class SampleLoader:
    """Loads the samples of `dataset`, which was built from `source`, one at a time.

    `is_modified` is whether any sample so far was, and `is_excerpt` whether `dataset` has only
    some of the images.
    """

    def __init__(
        self, cfg: Config, split: str, source: DataSource, dataset: BaseDataset, is_excerpt: bool
    ) -> None:
        self.cfg = cfg
        self.split = split
        self.source = source
        self.dataset = dataset
        self.is_excerpt = is_excerpt
        self._transforms = list(getattr(getattr(dataset, 'pipeline', None), 'transforms', ()))
        self._wrapped_dataset = dataset
        later_components = []
        action = 'a dataset wrapper or the data preprocessor cannot be built'
        with use_scope(source.scope), _explain_errors(lambda: action):
            for node in source.wrappers:
                options = copy.deepcopy(dict(node)) | {'dataset': _as_config(self._wrapped_dataset)}
                self._wrapped_dataset = DATASETS.build(options)
                later_components.append(self._wrapped_dataset.pipeline)
            self._preprocessor = _build_preprocessor(cfg)
        later_components.append(self._preprocessor or [])
        # These are not traced, so they are assumed to modify every sample.
        self._has_untraced_code = not source.has_stock_loading or _is_third_party(later_components)
        self.has_third_party_code = self._has_untraced_code or _is_third_party(self._transforms)
        self.is_modified = self._has_untraced_code
        self._require_mixing_wrapper()

    def _require_mixing_wrapper(self) -> None:
        if self.has_third_party_code:  # it may provide the other images
            return
        for index, transform in enumerate(self._transforms):
            if (name := type(transform).__name__) in _MIXING_TRANSFORMS:
                raise LabelError(
                    f'pipeline.{index} is {name}, which needs further images from a wrapper. Use '
                    "dict(type='MultiImageMixDataset', dataset=..., pipeline=...), and move "
                    f"{name} and the transforms after it to the wrapper's pipeline."
                )

    def select_record(self, record: dict) -> 'SampleLoader':
        """A loader for `record` alone, with new transforms, since some cache earlier images."""
        dataset = copy.copy(self.dataset)
        dataset.data_list = [record]
        with use_scope(self.source.scope):
            dataset.pipeline = Compose(copy.deepcopy(self.source.node.get('pipeline')))
        return SampleLoader(self.cfg, self.split, self.source, dataset, is_excerpt=True)

    def _trace_pipeline(self, sample: Sample, results: dict, only_files: bool) -> dict:
        sample.record = copy.copy(results)
        names = [type(transform).__name__ for transform in self._transforms]
        for index, transform in enumerate(self._transforms):
            shapes = _get_shape(results, 'img'), _get_shape(results, 'gt_seg_map')
            sample.transform_inputs.append(TransformInput(names[index], *shapes))
            if only_files and not any(name.startswith('Load') for name in names[index:]):
                raise _PipelineStoppedError
            labels = _serialize_labels(results) if _is_third_party(transform) else None
            results = transform(results)
            if results is None:
                sample.is_dropped = True
                raise _PipelineStoppedError
            if not isinstance(results, dict):
                sample.is_modified = True
                return Compose(self._transforms[index + 1 :])(results)
            sample.is_modified |= labels is not None and labels != _serialize_labels(results)
            sample.image_shape = sample.image_shape or _get_shape(results, 'img')
            if sample.mask is None and 'gt_seg_map' in results:
                sample.mask = np.array(results['gt_seg_map'])
        return results

    def _load_item(self, sample: Sample, index: int, only_files: bool) -> object:
        if not self._transforms:
            return self._wrapped_dataset[index]
        pipeline = self.dataset.pipeline

        def run_pipeline(results: dict) -> dict | None:
            is_mixed_in = bool(sample.record)  # a further image, for a mosaic for example
            if is_mixed_in:
                return pipeline(results)
            return self._trace_pipeline(sample, results, only_files)

        with patch.object(self.dataset, 'pipeline', run_pipeline):
            return self._wrapped_dataset[index]

    def _preprocess(self, item: object) -> list[BaseDataElement]:
        data_sample = item.get('data_samples') if isinstance(item, dict) else None
        if isinstance(data_sample, dict):  # of MultiBranch, whose preprocessor needs all branches
            return [x for x in data_sample.values() if isinstance(x, BaseDataElement)]
        if not isinstance(data_sample, BaseDataElement):
            return []
        collate_cfg = self.cfg[f'{self.split}_dataloader'].get('collate_fn')
        if collate_cfg and 'pseudo_collate' not in str(collate_cfg):
            return []
        if self._preprocessor is None:
            return [data_sample]
        batch = self._preprocessor(pseudo_collate([item]), self.split == 'train')
        outputs = batch.get('data_samples') if isinstance(batch, dict) else None
        return outputs if isinstance(outputs, list) else []

    def load_sample(self, index: int, only_files: bool = False) -> Sample:
        """If `only_files`, stop after the last loading transform, unless custom code follows."""
        sample = Sample(is_modified=self._has_untraced_code)

        def describe_action() -> str:
            name = sample.transform_inputs[-1].transform_name if sample.transform_inputs else ''
            is_mask = name == 'LoadAnnotations' and sample.record.get('seg_map_path')
            path = sample.record.get('seg_map_path' if is_mask else 'img_path', f'sample {index}')
            origin = f' of {self.source.ann_file}' if self.source.ann_file else ''
            return f'{path}{origin} cannot be loaded{f", in or after {name}" if name else ""}'

        with (
            use_scope(self.source.scope),
            _explain_errors(describe_action, self.source.ann_file),
            suppress(_PipelineStoppedError),
        ):
            item = self._load_item(sample, index, only_files and not self.has_third_party_code)
            sample.outputs = self._preprocess(item)
        self.is_modified |= sample.is_modified
        return sample
