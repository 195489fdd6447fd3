"""Digests of all training labels, found through the built dataset and not through its config."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.runner import Runner

from ..integration.random_state import fork_random_state
from .run_config import Differences, compute_digest, iter_file_chunks

_NON_LABEL_KEY = re.compile(r'img|image|file_?name|(stuff_)?text$')
_INSTANCE_KEYS = 'bbox', 'bbox_label', 'ignore_flag'
_THREAD_COUNT = 8  # hides the latency of a network file system


class LabelDigest(TypedDict):
    content: str
    status: str  # of the files' paths, sizes and timestamps; while it is equal, none is read again


LabelDigests = dict[str, LabelDigest]  # by the dataset's config key
_Sample = tuple[bytes, list[str]]  # a digest of the parsed labels, and the paths of label files


def _iter_leaf_datasets(dataset: object, key: str) -> Iterator[tuple[str, BaseDataset]]:
    if isinstance(children := getattr(dataset, 'datasets', None), list | tuple):
        for index, child in enumerate(children):
            yield from _iter_leaf_datasets(child, f'{key}.datasets.{index}')
    elif hasattr(child := getattr(dataset, 'dataset', None), 'get_data_info'):
        yield from _iter_leaf_datasets(child, f'{key}.dataset')
    elif hasattr(dataset, 'get_data_info'):
        yield key, getattr(dataset, '_dataset', dataset)  # `num_batch_per_epoch` wraps it


def _describe_sample(info: Mapping) -> _Sample:
    """Any string of `info`, except the image's, may name a label file."""
    instances = [[x.get(key) for key in _INSTANCE_KEYS] for x in info.get('instances') or ()]
    name = os.path.basename(str(info.get('img_path')))
    text = json.dumps([name, instances, info.get('gt_label')], default=_convert_array)
    paths: list[str] = []
    for key in sorted(info):
        values = info[key] if isinstance(info[key], list) else [info[key]]
        if values and isinstance(values[0], str | os.PathLike) and not _NON_LABEL_KEY.match(key):
            paths.extend(map(str, values))
    return hashlib.sha256(text.encode()).digest(), paths


def _convert_array(array: object) -> object:
    return np.asarray(array).tolist()


def _describe_status(path: str) -> str:
    """Return '' unless `path` is a local file. Unlike mtime, ctime cannot be preserved."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ''
    if not stat.S_ISREG(status.st_mode):
        return ''
    return f'{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}'


def _hash_files(paths: list[str]) -> dict[str, str]:
    return {path: compute_digest(iter_file_chunks(path)) for path in paths}


def _combine_samples(samples: Iterable[_Sample], value_by_path: Mapping[str, str]) -> str:
    """The order of the samples is ignored, as it may be that of a directory listing."""
    lines = (
        parsed + ''.join(value_by_path.get(path, '') for path in paths).encode(errors='replace')
        for parsed, paths in samples
    )
    return compute_digest(sorted(lines))


def _compute_label_digest(dataset: BaseDataset, stored: LabelDigest | None) -> LabelDigest:
    samples = [_describe_sample(dataset.get_data_info(index)) for index in range(len(dataset))]
    unique_paths = dict.fromkeys(path for _, paths in samples for path in paths)
    statuses = {path: status for path in unique_paths if (status := _describe_status(path))}
    status_digest = _combine_samples(samples, statuses)
    if stored and stored['status'] == status_digest:
        return stored
    files = list(statuses)
    contents: dict[str, str] = {}
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for part in pool.map(_hash_files, (files[i::_THREAD_COUNT] for i in range(_THREAD_COUNT))):
            contents |= part
    return {'content': _combine_samples(samples, contents), 'status': status_digest}


def compute_label_digests(runner: Runner, stored: LabelDigests) -> LabelDigests:
    """Hash the labels of each dataset inside the wrappers of the training dataset."""
    digests = {}
    leaves = _iter_leaf_datasets(runner.train_dataloader.dataset, 'train_dataloader.dataset')
    for key, dataset in leaves:
        try:
            with fork_random_state():  # a custom `get_data_info` may draw random numbers
                digests[key] = _compute_label_digest(dataset, stored.get(key))
        except Exception as error:  # a user's dataset may have any format, and must still train
            runner.logger.warning(f'A resume cannot compare the labels of {key}: {error!r}')
    return digests


def diff_label_digests(old: LabelDigests, new: LabelDigests) -> Differences:
    return {
        key: (f'labels {old[key]["content"]}', f'labels {new[key]["content"]}')
        for key in new
        if key in old and old[key]['content'] != new[key]['content']
    }
