import json
import shutil
from functools import cache
from pathlib import Path

import pytest
from mmengine import Config
from mmseg.datasets import BaseSegDataset

from mmloss_ext import stock_config
from mmloss_ext.check import require_data

CONFIGS = Path(__file__).parents[2] / 'configs'
SPLITS = 'train', 'val'
CITYSCAPES = 'mmseg::_base_/datasets/cityscapes.py'
VOC = 'mmdet::_base_/datasets/voc0712.py'
COCO = 'mmdet::_base_/datasets/coco_detection.py'
CAMVID = 'seg/camvid/fpn_r18_ce_camvid.py'
BCCD = 'det/bccd/faster-rcnn_r18_random_bccd.py'
VOC_FILES = 'JPEGImages/a.jpg', 'Annotations/a.xml', 'ImageSets/Main/{}.txt'
FILES = {
    CITYSCAPES: [
        'cityscapes/leftImg8bit/{}/ulm/a_leftImg8bit.png',
        'cityscapes/gtFine/{}/ulm/a_gtFine_labelTrainIds.png',
    ],
    COCO: ['coco/annotations/instances_{}2017.json', 'coco/{}2017/a.jpg'],
    CAMVID: ['camvid/images/{}/a.jpg', 'camvid/annotations/{}/a.png'],
    BCCD: [f'bccd/VOC2007/{name}' for name in VOC_FILES],
    VOC: [
        f'VOCdevkit/VOC{year}/{name.format(split)}'
        for year, split in ((2007, 'trainval'), (2007, 'test'), (2012, 'trainval'))
        for name in VOC_FILES
    ],
}
CONTENT = {
    '.txt': 'deleted\na\n',
    '.json': json.dumps({'images': [{'file_name': n} for n in ('deleted', 'a.jpg')]}),
}


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def _load_config(name):
    cfg = Config.fromfile(stock_config(name) if '::' in name else CONFIGS / name)
    cfg.setdefault('default_scope', name.partition('::')[0])
    return cfg.to_dict()


def create_files(name):
    paths = {Path('data', file.format(split)) for file in FILES[name] for split in SPLITS}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(CONTENT.get(path.suffix, ''))
    return Config(_load_config(name)), sorted(paths)


def get_exit_message(cfg, splits=SPLITS):
    try:
        require_data(cfg, splits)
    except SystemExit as error:
        return str(error)
    return None


@pytest.mark.parametrize('name', FILES)
def test_accepts_layout_and_requires_each_file(name):
    cfg, paths = create_files(name)
    assert get_exit_message(cfg) is None
    for path in paths:
        path.rename('backup')
        lines = get_exit_message(cfg).splitlines()
        (missing,) = [line.split()[1] for line in lines if line.startswith('  missing')]
        assert path.is_relative_to(missing.partition('*')[0])
        Path('backup').rename(path)


@pytest.mark.parametrize('name', FILES)
def test_reports_missing_or_nested_data_root(name):
    cfg, _ = create_files(name)
    root = Path(cfg.data_root)
    root.rename('backup')
    assert f'No such directory: {root.absolute()}' in get_exit_message(
        cfg
    ) and 'data_root=DIRECTORY' in get_exit_message(cfg)
    root.mkdir()
    Path('backup').rename(root / 'my download')
    assert get_exit_message(cfg).endswith(f"--cfg-options 'data_root={root}/my download'.")


def test_suggests_cityscapes_label_conversion():
    cfg, paths = create_files(CITYSCAPES)
    for path in paths[:2]:
        path.rename(path.with_name('a_gtFine_polygons.json'))
    *_, command = get_exit_message(cfg).splitlines()
    _, script, root, *_ = command.split()
    assert Path(script).is_file() and root == 'data/cityscapes'


def test_suggests_moving_nested_directories():
    cfg, _ = create_files(COCO)
    Path('data/coco/annotations_trainval2017').mkdir()
    shutil.move('data/coco/annotations', 'data/coco/annotations_trainval2017')
    assert (
        'Move data/coco/annotations_trainval2017/annotations to data/coco/annotations'
        in get_exit_message(cfg)
    )
    cfg, _ = create_files(COCO)
    Path('data/coco/val2017/val2017').mkdir()
    shutil.move('data/coco/val2017/a.jpg', 'data/coco/val2017/val2017')
    assert 'Move the files from data/coco/val2017/val2017 to data/coco/val2017' in get_exit_message(
        cfg
    )


def test_reports_unexpected_file_and_directory_names():
    cfg, _ = create_files(CAMVID)
    Path('data/camvid/images/val/a.jpg').rename('data/camvid/images/val/a.JPG')
    Path('data/camvid/annotations').rename('data/camvid/labels')
    assert 'such as a.JPG' in get_exit_message(
        cfg
    ) and 'contains images, labels' in get_exit_message(cfg)


def test_checks_only_requested_splits():
    cfg, _ = create_files(COCO)
    shutil.rmtree('data/coco/train2017')
    assert get_exit_message(cfg) and get_exit_message(cfg, ['test']) is None
    cfg.test_evaluator.ann_file = 'other.json'
    assert 'missing  other.json' in get_exit_message(cfg, ['test'])


def test_names_inherited_test_dataloader():
    cfg, _ = create_files(COCO)
    cfg.test_dataloader.dataset.data_root = 'data/base'
    cfg.test_evaluator.ann_file = 'data/base/val.json'
    message = get_exit_message(cfg, ['test'])
    assert 'test_dataloader = val_dataloader' in message and 'data_root' not in message
    cfg.test_dataloader, cfg.test_evaluator = cfg.val_dataloader, cfg.val_evaluator
    assert get_exit_message(cfg, ['test']) is None


def test_names_windows_path():
    cfg, _ = create_files(COCO)
    content = json.dumps({'images': [{'file_name': 'media\\a.jpg'}]})
    Path(cfg.val_evaluator.ann_file).write_text(content)
    assert 'media\\a.jpg has backslashes' in get_exit_message(cfg)


class CustomSuffixDataset(BaseSegDataset):
    def __init__(self, **options):
        super().__init__(img_suffix='.tif', **options)


class CustomLoadingDataset(BaseSegDataset):
    def load_data_list(self):
        return []


def test_checks_subclass_that_overrides_only_constructor():
    cfg, _ = create_files(CAMVID)
    cfg.train_dataloader.dataset.type = CustomSuffixDataset
    assert 'missing  data/camvid/images/train/*.tif' in get_exit_message(cfg)


@pytest.mark.parametrize(
    'change',
    [
        dict(type=CustomLoadingDataset),
        dict(type='Unregistered'),
        dict(data_root='s3://bucket/camvid'),
        dict(backend_args=dict(backend='petrel')),
        dict(pipeline=[dict(type='LoadImageFromFile', backend_args=dict(backend='lmdb'))]),
        dict(pipeline=[dict(type='LoadFromMyDatabase')]),
    ],
)
def test_skips_remote_or_custom_datasets(change):
    cfg = Config(_load_config(CAMVID))
    assert get_exit_message(cfg, ['train'])
    cfg.train_dataloader.dataset.update(change)
    assert get_exit_message(cfg, ['train']) is None
