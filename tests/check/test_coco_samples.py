"""What a detector receives from COCO files. Each remedy is applied, and its result is verified."""

import copy
import json
import logging
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DATASETS, TASK_UTILS, DefaultScope
from PIL import Image

from mmloss_ext import stock_config
from mmloss_ext.check import annotation_files, check_labels, require_labels
from mmloss_ext.check.ignore_regions import check_ignore_regions
from mmloss_ext.det.ignore_regions import LoadIgnoreRegions

CLASSES = 'red', 'green'
SPLITS = 'train', 'val'
BOX_LEFTS = {'red': 2, 'green': 26}


@pytest.fixture
def content(tmp_path, monkeypatch):
    """Three images of 48x32 pixels, each with a red and a green square."""
    monkeypatch.chdir(tmp_path)
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[4:20, 2:18, 0] = pixels[4:20, 26:42, 1] = 255
    images, annotations = [], []
    for image_id in 1, 2, 3:
        Image.fromarray(pixels).save(f'{image_id}.jpg')
        images.append(dict(id=image_id, file_name=f'{image_id}.jpg', width=48, height=32))
        for category_id, x in enumerate(BOX_LEFTS.values(), 1):
            ids = dict(id=len(annotations) + 1, image_id=image_id, category_id=category_id)
            polygon = [x, 4, x + 16, 4, x + 16, 20, x, 20]
            shape = dict(bbox=[x, 4, 16, 16], area=256, segmentation=[polygon], iscrowd=0)
            annotations.append(ids | shape)
    categories = [dict(id=1, name='red'), dict(id=2, name='green')]
    content = dict(images=images, annotations=annotations, categories=categories)
    save(content, 'train', 'val')
    return content


def save(content, *names):
    for name in names:
        Path(f'{name}.json').write_text(json.dumps(content))


def make_dataset(name, *transforms, classes=CLASSES, with_mask=False, **image_options):
    pipeline = [
        dict(type='LoadImageFromFile', **image_options),
        dict(type='LoadAnnotations', with_mask=with_mask),
        *transforms,
        dict(type='PackDetInputs'),
    ]
    return dict(
        type='CocoDataset',
        ann_file=f'{name}.json',
        data_prefix=dict(img=''),
        metainfo=dict(classes=classes),
        pipeline=pipeline,
    )


def make_config(*transforms, **options):
    preprocessor = dict(type='DetDataPreprocessor', pad_size_divisor=32)
    head = dict(type='RetinaHead', num_classes=2)
    cfg = dict(
        default_scope='mmdet',
        model=dict(data_preprocessor=preprocessor, bbox_head=head),
        train_dataloader=dict(dataset=make_dataset('train', *transforms, **options)),
        val_dataloader=dict(dataset=make_dataset('val', **options)),
        val_evaluator=dict(type='CocoMetric', ann_file='val.json'),
    )
    return Config(cfg)


def get_report(cfg):
    return '\n'.join(map(str, check_labels(cfg, SPLITS)))


def assert_error(cfg, pattern):
    with pytest.raises(SystemExit, match=f'fault: .*{pattern}'):
        require_labels(cfg, SPLITS)


def assert_correct_mapping(cfg):
    """The check passes, and each box lies on a square of the colour that its label names."""
    assert not get_report(cfg)
    for split in SPLITS:
        with DefaultScope.overwrite_default_scope('mmdet'):
            node = copy.deepcopy(cfg[f'{split}_dataloader'].dataset)
            dataset = DATASETS.build(node)
        classes = dataset.metainfo['classes']
        for item in dataset[0], dataset[len(dataset) - 1]:
            instances = item['data_samples'].gt_instances
            centers = instances.bboxes.centers.long()
            channels = item['inputs'][:, centers[:, 1], centers[:, 0]].argmax(0)
            colors = [('blue', 'green', 'red')[channel] for channel in channels]
            names = [classes[label] for label in instances.labels]
            assert names == colors == ['red', 'green']


def test_class_order(content):
    cfg = make_config(classes=('green', 'red'))
    assert_error(cfg, r"'red' in train\.json get label 0, which is 'green'.*Sort 'categories'")
    suggested_classes = re.search(r"set classes=\('(\w+)', '(\w+)'\)", get_report(cfg)).groups()
    assert_correct_mapping(make_config(classes=suggested_classes))
    content['categories'].reverse()
    save(content, 'train', 'val')
    assert_correct_mapping(cfg)


@pytest.mark.parametrize('name', ['val', 'second'])
def test_category_order_of_one_file(content, name):
    cfg = make_config()
    parts = [make_dataset('train'), make_dataset('second')]
    concatenation = dict(type='ConcatDataset', datasets=parts)
    cfg.train_dataloader.dataset = dict(type='RepeatDataset', times=2, dataset=concatenation)
    save(content, 'second')
    save(content | {'categories': content['categories'][::-1]}, name)
    assert_error(cfg, f"Sort 'categories' in {name}.json into that order, and keep their ids")
    save(content, name)
    assert_correct_mapping(cfg)


def test_evaluator_mapping_and_file(content):
    cfg = make_config()
    cfg.val_evaluator.ann_file = 'metric.json'
    save(content | {'categories': content['categories'][::-1]}, 'metric')
    assert_error(cfg, "class 0, 'red', as 'green' of metric.json")
    cfg.val_evaluator.sort_categories = True
    assert not get_report(cfg)
    content['images'][0]['file_name'] = 'other.jpg'
    save(content, 'metric')
    assert_error(cfg, "val_evaluator.ann_file='metric.json' has no image 1.jpg.*'val.json'")


def test_panoptic_dataset_is_scored_on_thing_classes(content):
    cfg = make_config()
    metainfo = dict(classes=(*CLASSES, 'sky'), thing_classes=CLASSES, stuff_classes=('sky',))
    cfg.val_dataloader.dataset.update(
        type='CocoPanopticDataset', ann_file='panoptic.json', metainfo=metainfo
    )
    cfg.val_dataloader.dataset.pipeline.pop(1)
    categories = [category | {'isthing': 1} for category in content['categories']]
    content['categories'] = [*categories, dict(id=3, name='sky', isthing=0)]
    content['annotations'] = [dict(image_id=1, segments_info=content['annotations'][:2])]
    save(content, 'panoptic')
    assert not get_report(cfg)


def test_class_order_of_one_split(content):
    cfg = make_config()
    cfg.val_dataloader.dataset.metainfo.classes = CLASSES[::-1]
    save(content | {'categories': content['categories'][::-1]}, 'val')
    assert_error(cfg, "'green' has index 0, but index 1 in train_dataloader.dataset")


def test_parent_category(content):
    content['categories'].insert(0, dict(id=0, name='red'))
    save(content, 'train', 'val')
    assert_error(make_config(), r"ids \[0, 1\] are all named 'red'. Rename")
    content['categories'][0]['name'] = 'squares'
    save(content, 'train', 'val')
    assert_correct_mapping(make_config())


def test_missing_category(content):
    cfg = make_config(classes=('blue', *CLASSES))
    cfg.model.bbox_head.num_classes = 3
    assert_error(cfg, "'categories' lack 'blue'. Add each at its index")
    content['categories'].insert(0, dict(id=9, name='blue'))
    save(content, 'train', 'val')
    assert re.fullmatch('warning: .* never occur in the training labels: blue.*', get_report(cfg))


@pytest.mark.parametrize(
    ('name', 'change', 'pattern'),
    [
        ('train', lambda x: x.update(iscrowd=1), "fault: .*train.json.*Set 'iscrowd' to 0"),
        ('train', lambda x: x.update(area=0), "fault: .*train.json.*'area' of 0"),
        ('train', lambda x: x.update(area='9'), "fault: .*train.json.*'area' has '9'"),
        ('train', lambda x: x.pop('area'), "fault: .*train.json.*'area' is missing"),
        ('train', lambda x: x.update(id=x['id'] % 2), "fault: .*train.json.*unique 'id'"),
        ('train', lambda x: x.update(image_id=str(x['image_id'])), "fault: .*'image_id' '1'"),
        ('train', lambda x: x.update(image_id=9), "fault: .*'image_id' that 'images' lacks"),
        ('train', lambda x: x.update(area=x['id'] - 1), "warning: .*1 of 6 objects.*'area'"),
        ('train', lambda x: x.update(segmentation=[]), "fault: .*train.json.*'segmentation'"),
        ('train', lambda x: x.update(segmentation=[[1, 2]]), "fault: .*'segmentation' needs 3"),
        ('train', lambda x: x.pop('iscrowd'), '$'),
        ('val', lambda x: x.pop('iscrowd'), "fault: .*val.json.*without 'iscrowd'"),
        ('val', lambda x: x.update(id=x['id'] - 1), "warning: .*val.json.*'id' 0"),
        ('val', lambda x: x.update(id=f'a{x["id"]}'), "fault: .*val.json.*numeric 'id'"),
    ],
)
def test_annotation_fields(content, name, change, pattern):
    cfg = make_config(with_mask=True)
    changed = copy.deepcopy(content)
    for annotation in changed['annotations']:
        change(annotation)
    save(changed, name)
    assert re.match(pattern, get_report(cfg))
    save(content, name)
    assert not get_report(cfg)


class RotateBack:
    def __call__(self, results):
        return results | {'img': np.rot90(results['img']).copy()}


class SwapLabels:
    def __call__(self, results):
        return results | {'gt_bboxes_labels': 1 - results['gt_bboxes_labels']}


class Identity:
    def __call__(self, results):
        return results


class NeedsRunner:
    def __call__(self, results):
        raise RuntimeError('no Runner')


def test_exif_rotation(content):
    exif = Image.Exif()
    exif[0x0112] = 6
    for path in Path().glob('*.jpg'):
        Image.open(path).copy().save(path, exif=exif)
    assert_error(make_config(dict(type=Identity)), 'loads as 32x48.*color_ignore_orientation')
    assert_correct_mapping(make_config(color_type='color_ignore_orientation'))
    assert not check_labels(make_config(dict(type=RotateBack)), ['train'])


@pytest.mark.parametrize(('orientation', 'height'), [(3, 32), (6, 48)])
def test_exif_rotation_that_keeps_size_is_warning(content, orientation, height):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for image in content['images']:
        image['height'] = height
        path = image['file_name']
        Image.open(path).crop((0, 0, 48, height)).save(path, exif=exif)
    save(content, 'train', 'val')
    [finding] = check_labels(make_config(), ['train'])
    assert re.match(f'warning: .*orientation {orientation}.*color_ignore_orientation', str(finding))
    assert_correct_mapping(make_config(color_type='color_ignore_orientation'))


def test_corners_in_bbox_are_warning(content):
    for annotation in content['annotations']:
        left, top, width, height = annotation['bbox']
        annotation['bbox'] = [left, top, left + width, top + height]
    save(content, 'train')
    assert re.fullmatch('warning: .*3 of 6 boxes in train.json.*', get_report(make_config()))


def test_local_backend_is_checked(content):
    cfg = make_config(classes=CLASSES[::-1], backend_args=dict(backend='local'))
    assert_error(cfg, "'red' in train.json get label 0")


def test_part_may_have_only_first_classes(content):
    cfg = make_config()
    parts = [make_dataset('train', classes=CLASSES[:1]), make_dataset('train')]
    dataset = dict(type='ConcatDataset', datasets=parts, ignore_keys=['classes'])
    cfg.train_dataloader.dataset = dataset
    assert 'fault' not in get_report(cfg)
    cfg.train_dataloader.dataset.datasets[0].metainfo.classes = CLASSES[1:]
    assert_error(cfg, "'green' has index 0, but index 1")


def test_metric_needs_no_fields_of_unlisted_classes(content):
    content['categories'].append(dict(id=3, name='blue'))
    content['annotations'].append(dict(id=9, image_id=1, category_id=3, bbox=[0, 0, 4, 4], area=16))
    save(content, 'val')
    assert re.fullmatch(r"warning: .*\['blue'\] count as background.*", get_report(make_config()))


def test_resized_images(content):
    for path, severity in ('1.jpg', 'warning'), ('2.jpg', 'fault'):
        Image.open(path).resize((24, 16)).save(path)
        assert re.match(
            f'{severity}: .* is 24x16, .*train.json are 48x32', get_report(make_config())
        )


def test_follows_labels_through_custom_transforms(content):
    save(content | {'categories': content['categories'][::-1]}, 'train')
    assert_error(make_config(dict(type=Identity)), "'red' in train.json get label 1")
    assert_correct_mapping(make_config(dict(type=SwapLabels)))


def test_crash_in_custom_transform_is_warning(content):
    assert re.fullmatch(
        'warning: .*not checked.*no Runner', get_report(make_config(dict(type=NeedsRunner)))
    )


def test_pipeline_may_drop_some_objects_but_not_all(content):
    crop = dict(type='RandomCrop', crop_size=(4, 4))
    assert not get_report(make_config(crop))
    drop_all = dict(type='FilterAnnotations', min_gt_bbox_wh=(20, 20))
    assert_error(make_config(drop_all), 'the pipeline drops or ignores every object')


def test_filter_that_leaves_no_image(content):
    cfg = make_config()
    cfg.train_dataloader.dataset.filter_cfg = dict(min_size=33)
    assert_error(cfg, 'filter_cfg')


def test_large_file_is_read_in_part_until_it_looks_wrong(content, monkeypatch):
    monkeypatch.setattr(annotation_files, 'MAX_FILE_BYTES', 0)
    monkeypatch.setattr(annotation_files, '_EXCERPT_IMAGE_COUNT', 1)
    content['annotations'][-1]['category_id'] = 9
    save(content, 'train')
    assert not get_report(make_config())
    assert 'category_id 9' in str(check_labels(make_config(), SPLITS, read_all=True))
    content['annotations'][-1]['category_id'] = 2
    for annotation in content['annotations'][:2]:
        annotation['iscrowd'] = 1
    save(content, 'train')
    assert not get_report(make_config())
    assert_error(make_config(classes=CLASSES[::-1]), 'in train.json get label')


def test_has_no_side_effects(content, capsys, monkeypatch):
    def get_state():
        generators = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()
        instances = list(MMLogger._instance_dict), list(MessageHub._instance_dict)
        return repr((generators, instances, logging.root.manager.disable, cfg.to_dict()))

    cfg = make_config(dict(type='RandomFlip', prob=0.5))
    content['annotations'][0]['id'] = 0
    save(content, 'val')
    state = get_state()
    monkeypatch.setenv('RANK', '1')
    require_labels(cfg, SPLITS)
    assert get_state() == state and capsys.readouterr() == ('', '')
    monkeypatch.setenv('RANK', '0')
    require_labels(cfg, SPLITS)
    assert "'id' 0" in capsys.readouterr().err


REGIONS = dict(type='LoadIgnoreRegions', file='regions.json')


def test_ignore_regions_in_every_part(content):
    regions = dict(format_version=1, images=[dict(path='1.jpg', boxes=[[0, 0, 9, 9]])])
    save(regions, 'regions')
    parts = [make_dataset('train'), make_dataset('train')]
    parts[0]['pipeline'].insert(1, REGIONS)
    cfg = make_config()
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=parts)
    assert_error(cfg, r'datasets\.1\.pipeline does not read them')
    cfg.train_dataloader.dataset.datasets[1].pipeline.insert(1, REGIONS)
    assert not get_report(cfg)


def test_deeply_nested_regions_file_is_named(content):
    Path('regions.json').write_text('[' * 200_000 + ']' * 200_000)
    with pytest.raises(ValueError, match=r'Cannot parse file=regions\.json'):
        LoadIgnoreRegions('regions.json')


def load_detector_with_regions(name):
    cfg = Config.fromfile(stock_config(f'mmdet::{name}_coco.py'))
    cfg.train_dataloader.dataset.pipeline.insert(1, REGIONS)
    return cfg


@pytest.mark.parametrize(
    'name', ['fcos/fcos_r50-caffe_fpn_gn-head_1x', 'dino/dino-4scale_r50_8xb2-12e']
)
def test_detector_that_cannot_read_regions(name):
    cfg = load_detector_with_regions(name)
    if 'fcos' in name:
        cfg.model.train_cfg = dict(assigner=dict(type='FusedMaxIoUAssigner', ignore_iof_thr=0.5))
    [finding] = check_ignore_regions(cfg)
    assert finding.is_fault and 'Remove LoadIgnoreRegions' in finding.message


@pytest.mark.parametrize(
    ('name', 'expected_keys'),
    [
        ('rtmdet/rtmdet_tiny_8xb32-300e', ['assigner', 'switch_pipeline']),
        ('faster_rcnn/faster-rcnn_r50_fpn_1x', ['rpn.assigner', 'rcnn.assigner']),
    ],
)
def test_advice_for_ignore_regions_works(name, expected_keys):
    cfg = load_detector_with_regions(name)
    findings = check_ignore_regions(cfg)
    for finding, key in zip(findings, expected_keys, strict=True):
        assert finding.key.endswith(key)
        if key == 'switch_pipeline':
            cfg.custom_hooks[-1].switch_pipeline.insert(1, REGIONS)
        for option, text, number in re.findall(r"(\w+)=(?:'(\w+)'|(\d\.\d))", finding.message):
            cfg.merge_from_dict({f'{finding.key}.{option}': text or float(number)})
    assert not check_ignore_regions(cfg)
    if 'rtmdet' in name:
        with DefaultScope.overwrite_default_scope('mmdet'):
            assert TASK_UTILS.build(cfg.model.train_cfg.assigner).ignore_iof_thr == 0.5
