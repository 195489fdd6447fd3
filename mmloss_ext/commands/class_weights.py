"""Compute class weights from the labels of a config's training set."""

import argparse
import copy
import json
from itertools import takewhile
from pathlib import Path

import numpy as np
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS, init_default_scope
from rich.console import Console
from rich.progress import track

from ..check import require_data, require_labels
from ..check.config_tree import get_type_name
from ..check.data_sources import is_third_party_transform
from ..integration.scopes import get_framework, get_scope
from ..runs.archive import archive_files
from ..runs.datasets import filter_transforms, iter_leaf_datasets
from ..runs.launch import add_cfg_options, load_config
from .terminal import print_table

SCHEMES = ('enet', 'median', 'inverse')


def _select_label_transforms(pipeline: list[dict]) -> list[dict]:
    """Those that load or may remap labels. Stock ones only resize, crop or change the image."""
    if filter_transforms(pipeline, 'LabelsToChannels'):
        raise ValueError(
            'class-weights counts one class per pixel, but the pipeline has LabelsToChannels. '
            'Set pos_weight in the loss instead.'
        )
    unpacked = list(takewhile(lambda step: 'Pack' not in get_type_name(step), pipeline))
    if not any(map(is_third_party_transform, unpacked)):
        return filter_transforms(unpacked, 'Annotations')
    return [x for x in unpacked if 'Load' in get_type_name(x) or is_third_party_transform(x)]


def _build_label_dataset(dataset_cfg: dict) -> BaseDataset:
    """The dataset with a pipeline that loads only the labels."""
    pipeline = _select_label_transforms(dataset_cfg['pipeline'])
    dataset = DATASETS.build(copy.deepcopy(dict(dataset_cfg, pipeline=pipeline, lazy_init=True)))
    directory = Path(dataset.data_prefix['img_path'])
    if not directory.is_dir() or not dataset.load_data_list():
        raise ValueError(f'No images in {directory}. Pass --cfg-options data_root=DIRECTORY.')
    return dataset


def count_pixels(dataset_cfg: dict) -> tuple[list[str], np.ndarray]:
    """The class names, and the pixel counts with shape (images, classes)."""
    datasets = [_build_label_dataset(leaf.config) for leaf in iter_leaf_datasets(dataset_cfg)]
    names = list(datasets[0].metainfo['classes'])
    images = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
    counts = np.zeros((len(images), len(names)), np.int64)
    for row, (dataset, index) in enumerate(track(images, 'Counting', console=Console(stderr=True))):
        sample = dataset[index]
        if 'gt_seg_map' not in sample:
            raise ValueError('The training pipeline loads no labels. Add LoadAnnotations to it.')
        labels = sample['gt_seg_map'][sample['gt_seg_map'] != dataset.ignore_index]
        if labels.size and labels.max() >= len(names):
            raise ValueError(
                f'{sample["seg_map_path"]} contains label {labels.max()}, expected 0 to '
                f'{len(names) - 1} or ignore_index={dataset.ignore_index}. Remap the masks, or '
                "correct the dataset's classes or ignore_index."
            )
        counts[row] = np.bincount(labels, minlength=len(names))
    return names, counts


def compute_class_weights(counts: np.ndarray, scheme: str) -> np.ndarray:
    """Weights with mean 1, from counts of shape (images, classes). An absent class gets 1."""
    pixel_counts = counts.sum(0)
    is_present = pixel_counts > 0
    if not is_present.any():
        raise ValueError('Every pixel is ignored. Check ignore_index and reduce_zero_label.')
    frequency = pixel_counts[is_present] / pixel_counts.sum()
    if scheme == 'median':  # the frequency within the images that contain the class
        frequency = pixel_counts[is_present] / (counts.sum(1) @ (counts > 0))[is_present]
    unnormalized = 1 / np.log(1.02 + frequency) if scheme == 'enet' else 1 / frequency
    weights = np.ones(len(pixel_counts))
    weights[is_present] = unnormalized / unnormalized.mean()
    return weights


def _save_weights(weights: list[float], path: Path) -> None:
    content = json.dumps(weights).encode()
    if path.exists() and path.read_bytes() != content:
        print(f'Archived the existing weights as {archive_files([path])[path]}')
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config', help='an mmseg config')
    parser.add_argument('--scheme', choices=SCHEMES, default='enet')
    parser.add_argument('--out', type=Path, help='output .json file, to pass as class_weight=')
    add_cfg_options(parser)
    args = parser.parse_args()
    if args.out and args.out.suffix.lower() != '.json':
        parser.error(f'--out must end in .json, got {args.out}.')
    if args.out and args.out.exists() and (args.out.is_dir() or b'{' in args.out.read_bytes()):
        parser.error(f'--out {args.out} exists and is not a list of weights. Pass another path.')
    cfg = load_config(args.config, args.cfg_options)
    scope = get_scope(cfg)
    if get_framework(cfg) != 'mmseg':
        parser.error(f'config must define an mmseg model, got {args.config} with scope {scope!r}.')
    require_data(cfg, ('train',))
    require_labels(cfg, ('train',))
    init_default_scope(scope)
    try:
        names, counts = count_pixels(cfg.train_dataloader.dataset)
        weights = [float(f'{weight:.4g}') for weight in compute_class_weights(counts, args.scheme)]
    except ValueError as error:
        raise SystemExit(str(error)) from error
    fractions = counts.sum(0) / counts.sum()
    rows = (
        (str(name), f'{fraction:.3%}' if fraction else 'never occurs', str(weight))
        for name, fraction, weight in zip(names, fractions, weights, strict=True)
    )
    print_table(['class', 'pixel fraction', 'weight'], rows)
    print(f'class_weight={weights}')
    if args.out:
        _save_weights(weights, args.out)
