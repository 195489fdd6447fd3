"""Loads a random sample of each split, or all of it, and compares it with the files."""

import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence

from mmengine.config import Config
from rich.console import Console
from rich.progress import track
from torch.utils.data import IterableDataset

from ..runs.datasets import iter_leaf_datasets
from ..runs.launch import import_framework
from .annotation_files import MAX_FILE_BYTES
from .config_tree import walk_config
from .data_sources import DataSource, is_third_party_transform, list_sources
from .det_labels import BoxValidator
from .findings import Finding, make_error, make_warning, report_findings
from .head_builder import summarize_error
from .isolation import isolate_data_loading
from .label_validator import (
    CustomCodeError,
    LabelError,
    LabelValidator,
    format_values,
    list_records,
)
from .sample_loader import SampleLoader, build_wrappers
from .seg_labels import MaskValidator
from .split_lists import read_split_list

_VALIDATORS = {'mmseg': MaskValidator, 'mmdet': BoxValidator}
_SAMPLE_SECONDS = 0.6  # per split
_DEFERRED_ERROR_SECONDS = 20  # a rare class may occur only after many images
_MIN_SAMPLE_SIZE = 4  # per dataset. Further samples skip the augmentations and the preprocessor
_MAX_PRESELECTION_SIZE = 2000
_MAX_ERROR_COUNT = 10

_SampleIndex = tuple[SampleLoader, int, bool]  # the arguments of `SampleLoader.load_sample`


def _get_completeness(record: dict) -> tuple[bool, bool]:
    """Whether an image has its files, and whether each of its objects has a mask."""
    paths = [record.get('img_path'), record.get('seg_map_path')]
    has_files = all(os.path.isfile(path) for path in paths if isinstance(path, str))
    return has_files, all('mask' in instance for instance in record.get('instances') or ())


def _order_indices(loader: SampleLoader) -> list[int]:
    """The indices in random order, except that incomplete images, which may fail, are first."""
    indices = list(range(len(loader.dataset)))
    random.Random(0).shuffle(indices)
    if records := list_records(loader.dataset):
        candidates = indices[:_MAX_PRESELECTION_SIZE]
        indices[: len(candidates)] = sorted(
            candidates, key=lambda index: _get_completeness(records[index])
        )
    return indices


def _interleave_indices(loaders: list[SampleLoader]) -> list[_SampleIndex]:
    orders = [(loader, _order_indices(loader)) for loader in loaders]
    return [
        (loader, indices[position], position >= _MIN_SAMPLE_SIZE)
        for position in range(max((len(indices) for _, indices in orders), default=0))
        for loader, indices in orders
        if position < len(indices)
    ]


def _limit_time(indices: list[_SampleIndex], validator: LabelValidator) -> Iterator[_SampleIndex]:
    start = time.monotonic()
    for loader, index, is_optional in indices:
        timeout = _DEFERRED_ERROR_SECONDS if validator.needs_more_samples() else _SAMPLE_SECONDS
        if is_optional and time.monotonic() - start > timeout:
            return
        yield loader, index, is_optional


def _make_finding(key: str, error: LabelError | CustomCodeError) -> Finding:
    if isinstance(error, CustomCodeError):
        return make_warning(key, f'not checked: {error}')
    return make_error(key, str(error))


def _can_load(source: DataSource, read_all: bool) -> bool:
    """A video's frames need its sampler, and only a COCO file can be read in part."""
    if hasattr(source.cls, 'get_len_per_video') or not hasattr(source.cls, '__len__'):
        return False
    if issubclass(source.cls, IterableDataset):
        return False
    if read_all or source.has_coco_file or not os.path.isfile(source.ann_file):
        return True
    return os.path.getsize(source.ann_file) <= MAX_FILE_BYTES


def _create_loader(validator: LabelValidator, source: DataSource) -> SampleLoader:
    classes = (source.node.get('metainfo') or {}).get('classes') if source.layout else None
    if isinstance(classes, str) and not os.path.isfile(classes):
        raise LabelError(f'classes={classes!r} must be a tuple: ({classes!r},), with the comma.')
    if source.layout and not source.has_coco_file and os.path.isfile(source.ann_file):
        read_split_list(source.ann_file)
    return validator.create_loader(source)


def _require_images(loader: SampleLoader) -> None:
    source = loader.source
    if not len(loader.dataset) and source.node.get('serialize_data', True):  # which would fail
        raise LabelError(
            f'{source.key} has no image left with filter_cfg={source.node.get("filter_cfg")}. '
            f'Check it against the objects, widths and heights in {source.ann_file or "the data"}.'
        )


def _require_class_count(validator: LabelValidator, source: DataSource) -> None:
    classes = source.classes if source.layout else ()
    for key, count in validator.list_class_counts(source):
        if classes and count != len(classes):
            raise LabelError(
                f'{key} is {count}, but the dataset has {len(classes)} classes '
                f'({format_values(classes, 4)}). Set num_classes={len(classes)}, or correct '
                'metainfo.'
            )


def _compare_class_indices(source: DataSource, reference: DataSource) -> list[str]:
    """Raise LabelError if a class has two indices. Two names for one index may be synonyms."""
    reference_names = [str(name).casefold() for name in reference.classes]
    hint = 'List the same classes, in the same order, in the metainfo of both.'
    warnings = []
    for index, name in enumerate(source.classes):
        if reference_names[index : index + 1] == [folded_name := str(name).casefold()]:
            continue
        if folded_name in reference_names:
            raise LabelError(
                f'class {name!r} has index {index}, but index {reference_names.index(folded_name)} '
                f'in {reference.key}. {hint}'
            )
        if index < len(reference_names):
            warnings.append(
                f'label {index} is {name!r} in {source.key}, but {reference.classes[index]!r} in '
                f'{reference.key}. {hint}'
            )
    return warnings[:1]


class _LabelCheck:
    """Checks the splits of one config. `is_modified` is by the key of each dataset loaded."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.training_sources = list_sources(cfg, 'train')
        self.is_modified: dict[str, bool] = {}

    def _check_samples(
        self, validator: LabelValidator, loaders: list[SampleLoader]
    ) -> tuple[list[Finding], bool]:
        """The findings, and whether every sample was read."""
        indices = _interleave_indices(loaders)
        selected_indices: Iterable[_SampleIndex] = _limit_time(indices, validator)
        if validator.read_all and indices:
            description = f'Reading {validator.split} labels'
            selected_indices = track(indices, description, console=Console(stderr=True))
        findings = []
        sample_count = 0
        for loader, index, only_files in selected_indices:
            try:
                validator.check_sample(loader, loader.load_sample(index, only_files))
                sample_count += 1
            except (LabelError, CustomCodeError) as error:
                findings.append(_make_finding(loader.source.key, error))
                if isinstance(error, CustomCodeError):
                    loader.is_modified = True
                if isinstance(error, CustomCodeError) or not validator.read_all:
                    break
        if (omitted_count := len(findings) - _MAX_ERROR_COUNT) > 0:
            message = f'{omitted_count} more images have errors.'
            findings[_MAX_ERROR_COUNT:] = [make_error(findings[-1].key, message)]
        return findings, sample_count == len(indices)

    def _may_change_labels(self, source: DataSource) -> bool:
        if source.key in self.is_modified:
            return self.is_modified[source.key]
        return any(map(is_third_party_transform, source.list_transforms()))

    def _check_classes(self, validator: LabelValidator, source: DataSource) -> None:
        """Compare the class names with the model's, unless custom code changes the labels."""
        sources = self.training_sources or list_sources(self.cfg, validator.split)
        reference = max(sources, key=lambda candidate: len(candidate.classes))
        if self._may_change_labels(source) or self._may_change_labels(reference):
            return
        # One part of the training set may have only the first classes.
        _require_class_count(validator, reference if validator.split == 'train' else source)
        if not validator.is_open_vocabulary:
            validator.warnings += _compare_class_indices(source, reference)

    def check_split(self, validator: LabelValidator) -> list[Finding]:
        sources = list_sources(self.cfg, validator.split)
        key = f'{validator.split}_dataloader.dataset'
        loaders = []
        findings = []
        for source in sources:
            try:
                if _can_load(source, validator.read_all):
                    loaders.append(_create_loader(validator, source))
            except (LabelError, CustomCodeError) as error:
                findings.append(_make_finding(source.key, error))
        if findings:
            return findings
        findings, is_complete = self._check_samples(validator, loaders)
        self.is_modified |= {loader.source.key: loader.is_modified for loader in loaders}
        for loader in loaders:
            try:
                self._check_classes(validator, loader.source)
            except LabelError as error:  # it explains any label that is out of range
                return [_make_finding(loader.source.key, error)]
        if findings or not loaders:
            return findings
        node = self.cfg[f'{validator.split}_dataloader'].dataset
        datasets = {loader.source.key: loader.dataset for loader in loaders}
        try:
            validator.check_split(loaders, is_complete and len(loaders) == len(sources))
            for loader in loaders:
                _require_images(loader)
            if len(datasets) == len(list(iter_leaf_datasets(node))):
                build_wrappers(key, node, datasets)
        except (LabelError, CustomCodeError) as error:
            return [_make_finding(key, error)]
        return [make_warning(key, message) for message in dict.fromkeys(validator.warnings)]


def check_labels(cfg: Config, splits: Sequence[str], read_all: bool = False) -> list[Finding]:
    """The findings for `splits` ('train', 'val' or 'test'), which have passed `require_data`."""
    if not (framework := import_framework(cfg)):
        return []
    findings = []
    checked_options = []
    with isolate_data_loading(cfg):
        check = _LabelCheck(cfg)
        for split in splits:
            loader = cfg.get(f'{split}_dataloader')
            evaluator = cfg.get(f'{split}_evaluator')
            if not isinstance(loader, dict):
                continue
            if split == 'test' and (loader.get('dataset'), evaluator) in checked_options:
                continue
            if any(node.get('format_only') for _, node in walk_config('', evaluator)):
                continue  # the labels of a benchmark's test set are withheld, or all ignored
            checked_options.append((loader.get('dataset'), evaluator))
            try:
                findings += check.check_split(_VALIDATORS[framework](cfg, split, read_all))
            except Exception as error:  # a custom dataset may have any format
                message = f'not checked: {summarize_error(error)}.'
                findings.append(make_warning(f'{split}_dataloader.dataset', message))
    return findings


def require_labels(cfg: Config, splits: Sequence[str]) -> None:
    """Validate a sample of the labels, print the warnings, and exit on an error."""
    report_findings(
        check_labels(cfg, splits),
        f'Stopped: the labels of {cfg.filename or "the config"} have errors. '
        '`mmloss check --data` validates all labels, and --no-check skips this check.',
    )
