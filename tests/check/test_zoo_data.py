"""The zoos' datasets, pipelines and data preprocessors give no error on valid files."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from mmengine import Config
from PIL import Image

from mmloss_ext.check import check_labels, data_sources
from mmloss_ext.check.config_tree import get_type_name, walk_config
from mmloss_ext.check.isolation import isolate_data_loading
from tests.zoo import load_zoo_configs

HEIGHT, WIDTH = 96, 128
BOX = dict(bbox=[20, 20, 60, 50], area=3000, iscrowd=0)


def save_image(path, pixels=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((HEIGHT, WIDTH, 3), 99, np.uint8) if pixels is None else pixels
    Image.fromarray(pixels).save(path)


def save_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_masks(dataset):
    first_label = int(dataset.reduce_zero_label)
    mask = np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH) % len(dataset.metainfo['classes'])
    save_image(Path(dataset.data_prefix['img_path'], f'a{dataset.img_suffix}'))
    mask_path = Path(dataset.data_prefix['seg_map_path'], f'a{dataset.seg_map_suffix}')
    save_image(mask_path, (mask + first_label).astype(np.uint8))
    if dataset.ann_file and Path(dataset.ann_file).suffix:
        save_text(dataset.ann_file, 'a\n')


def write_voc(dataset):
    root = Path(dataset.sub_data_root)
    save_text(dataset.ann_file, 'a\n')
    save_image(root / dataset.img_subdir / 'a.jpg')
    box = '<bndbox><xmin>20</xmin><ymin>20</ymin><xmax>80</xmax><ymax>70</ymax></bndbox>'
    objects = f'<object><name>{dataset.metainfo["classes"][0]}</name>{box}</object>'
    save_text(root / dataset.ann_subdir / 'a.xml', f'<annotation>{objects}</annotation>')


def write_coco(dataset, metric_paths):
    metainfo = dataset.metainfo
    things = metainfo.get('thing_classes', ())
    categories = [
        dict(id=index, name=name, isthing=name in things)
        for index, name in enumerate(metainfo['classes'], 1)
    ]
    annotation = dict(BOX, id=1, image_id=1, category_id=1, segmentation=[[20, 20, 80, 20, 80, 70]])
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    if 'Panoptic' in type(dataset).__name__:
        annotation = dict(image_id=1, file_name='a.png', segments_info=[annotation])
        mask = np.dstack([mask + 1, mask, mask])
    image = dict(id=1, file_name='a.jpg', width=WIDTH, height=HEIGHT)
    content = dict(images=[image], annotations=[annotation], categories=categories)
    for path in dataset.ann_file, *metric_paths:
        save_text(path, json.dumps(content))
    save_image(Path(dataset.data_prefix['img'], 'a.jpg'))
    if dataset.data_prefix.get('seg'):
        save_image(Path(dataset.data_prefix['seg'], f'a{dataset.seg_map_suffix}'), mask)


def has_plain_coco_file(source):
    if source.node.get('proposal_file'):
        return False
    is_panoptic = source.cls.__name__ == 'CocoPanopticDataset' and find_spec('panopticapi')
    return source.layout == data_sources.COCO_LAYOUT or is_panoptic


def is_inside_test_directory(source):
    paths = source.ann_file, *getattr(source.lazy_dataset, 'data_prefix', {}).values()
    return all(Path(path).resolve().is_relative_to(Path.cwd().parent) for path in paths)


def write_files(cfg, split):
    """Return whether the format of every dataset of the split is known."""
    sources = data_sources.list_sources(cfg, split)
    for source in sources:
        if not is_inside_test_directory(source) or not source.find_transform('LoadImageFromFile'):
            return False
        if source.layout == data_sources.SEGMENTATION_LAYOUT:
            write_masks(source.lazy_dataset)
        elif source.layout == data_sources.VOC_LAYOUT:
            write_voc(source.lazy_dataset)
        elif has_plain_coco_file(source):
            metrics = data_sources.list_coco_metrics(cfg, split)
            write_coco(
                source.lazy_dataset,
                [x['ann_file'] for _, x in metrics if x['ann_file'].startswith('data')],
            )
        else:
            return False
    return bool(sources)


def get_signature(cfg, split):
    """Equal for splits that differ only in the network, or in options such as the image size."""
    dataset = cfg[f'{split}_dataloader'].get('dataset')
    nodes = [dataset, cfg.get(f'{split}_evaluator'), cfg.model.get('data_preprocessor')]
    type_names = tuple(get_type_name(node) for _, node in walk_config('', nodes) if 'type' in node)
    class_counts = frozenset(str(x.get('num_classes')) for _, x in walk_config('', cfg.model))
    return type_names, class_counts


@pytest.mark.sweep
@pytest.mark.parametrize('framework', ['mmseg', 'mmdet'])
def test_zoo_has_no_false_error(framework, tmp_path, monkeypatch):
    signatures = set()
    errors = []
    checked_count = 0
    for name, zoo_cfg in load_zoo_configs(framework).items():
        for split in 'train', 'val':
            if not zoo_cfg.get(f'{split}_dataloader'):
                continue
            if (signature := get_signature(zoo_cfg, split)) in signatures:
                continue
            signatures.add(signature)
            directory = tmp_path / str(len(signatures)) / 'work'  # some paths start with ..
            directory.mkdir(parents=True)
            monkeypatch.chdir(directory)
            cfg = Config(zoo_cfg.to_dict())
            with isolate_data_loading(cfg):
                if not write_files(cfg, split):
                    continue
            checked_count += 1
            findings = check_labels(cfg, [split])
            errors += [f'{name}: {finding}' for finding in findings if finding.is_fault]
    assert checked_count > 15
    errors = [error for error in errors if not error.endswith('Install the package.')]
    assert not errors, '\n'.join(errors)
