"""What a segmentor receives from mask files. Each remedy is applied, and its result is verified."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
from mmengine import Config
from mmengine.registry import DATASETS, DefaultScope
from mmseg.datasets import BaseSegDataset
from mmseg.models import FCNHead
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from mmloss_ext.check import check_labels, labels
from mmloss_ext.commands.class_weights import count_pixels

CLASSES = 'soil', 'crop', 'weed'
MASK = np.tile(np.arange(3, dtype=np.uint8).repeat(8), (16, 1))
RESIZE = dict(type='Resize', scale=(48, 32))
CROP = dict(type='RandomCrop', crop_size=(8, 8))


@pytest.fixture(autouse=True)
def _write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in 'train', 'val':
        save_masks(split, MASK, MASK)


def save_masks(directory, *masks):
    Path(directory).mkdir(exist_ok=True)
    for index, mask in enumerate(masks):
        Image.new('RGB', (24, 16)).save(f'{directory}/{index}.jpg')
        Image.fromarray(mask).save(f'{directory}/{index}.png')


def make_dataset(directory, *transforms, classes=CLASSES, **options):
    loaders = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')
    return dict(
        type='BaseSegDataset',
        data_prefix=dict(img_path=directory, seg_map_path=directory),
        metainfo=dict(classes=classes),
        pipeline=[*loaders, *transforms, dict(type='PackSegInputs')],
        **options,
    )


def make_config(*transforms, classes=CLASSES, **options):
    preprocessor = dict(type='SegDataPreProcessor', size=(32, 32))
    head = dict(type='FCNHead', num_classes=len(classes))
    options['classes'] = classes
    cfg = dict(
        default_scope='mmseg',
        model=dict(data_preprocessor=preprocessor, decode_head=head),
        train_dataloader=dict(dataset=make_dataset('train', *transforms, **options)),
        val_dataloader=dict(dataset=make_dataset('val', **options)),
        val_evaluator=dict(type='IoUMetric'),
    )
    return Config(cfg)


def get_report(cfg):
    return '\n'.join(map(str, check_labels(cfg, ('train', 'val'))))


def load_class_names(cfg, split='train'):
    """The class that each of the mask's three stripes is trained or evaluated as."""
    assert not get_report(cfg)
    with DefaultScope.overwrite_default_scope('mmseg'):
        dataset = DATASETS.build(copy.deepcopy(cfg[f'{split}_dataloader'].dataset))
    names = dict(enumerate(dataset.metainfo['classes']))
    return tuple(map(names.get, dataset[0]['data_samples'].gt_sem_seg.data[0, 0, ::8].tolist()))


def test_reduce_zero_label_with_named_zero():
    report = get_report(make_config(reduce_zero_label=True))
    assert re.match(r"fault: train.*\.png.*label 1 becomes 'soil'.*reduce_zero_label=False", report)
    assert load_class_names(make_config(reduce_zero_label=False)) == CLASSES
    cfg = make_config(reduce_zero_label=True, classes=CLASSES[1:])
    assert load_class_names(cfg) == (None, 'crop', 'weed')


def test_advises_reduce_zero_label_only_without_background_class():
    assert 'reduce_zero_label=True' in get_report(make_config(classes=CLASSES[1:]))
    report = get_report(make_config(classes=('background', 'crop')))
    assert 'set num_classes=3' in report and 'reduce_zero_label' not in report


def test_reduce_zero_label_with_rare_last_class(monkeypatch):
    monkeypatch.setattr(labels, '_SAMPLE_SECONDS', 0)
    save_masks('train', *[MASK] * 20, MASK + 1)
    assert re.fullmatch('warning: val.*', get_report(make_config(reduce_zero_label=True)))


def test_reduce_zero_label_in_one_split():
    cfg = make_config()
    cfg.val_dataloader.dataset.reduce_zero_label = True
    assert re.match('fault: val.*shifts every class', get_report(cfg))
    save_masks('val', MASK + 1, MASK + 1)
    assert load_class_names(cfg, 'val') == CLASSES


def test_warns_about_classes_that_never_occur():
    report = get_report(make_config(classes=(*CLASSES, 'rock', 'pipe')))
    assert re.fullmatch('warning: train.*2 of the classes never occur.*rock, pipe.*', report)


def test_class_order_of_one_split_or_part():
    cfg = make_config()
    cfg.val_dataloader.dataset.metainfo.classes = CLASSES[::-1]
    assert re.match("fault: val.*'weed' has index 0, but index 2", get_report(cfg))
    cfg = make_config()
    parts = [make_dataset('train'), make_dataset('val', classes=CLASSES[::-1])]
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=parts)
    assert re.match(r'fault: train_dataloader.dataset.datasets.1: .*same order', get_report(cfg))
    cfg.train_dataloader.dataset.datasets[1].metainfo.classes = CLASSES
    assert load_class_names(cfg) == CLASSES


def test_other_name_for_one_index_is_warning():
    cfg = make_config()
    cfg.val_dataloader.dataset.metainfo.classes = 'Soil', 'maize', 'weed'
    assert re.fullmatch("warning: val.*label 1 is 'maize'.*but 'crop'.*", get_report(cfg))
    cfg.val_dataloader.dataset.metainfo.classes = 'Crop', 'Soil', 'Weed'
    assert re.match("fault: val.*'Crop' has index 0, but index 1", get_report(cfg))


class ReducingDataset(BaseSegDataset):
    def __init__(self, reduce_zero_label=True, **options):
        super().__init__(reduce_zero_label=reduce_zero_label, **options)


def test_reduce_zero_label_as_default_of_custom_dataset():
    cfg = make_config()
    cfg.train_dataloader.dataset.type = ReducingDataset
    assert re.match('fault: train.*shifts every class', get_report(cfg))
    cfg.train_dataloader.dataset.reduce_zero_label = False
    assert load_class_names(cfg) == CLASSES


class ListDataset(Dataset):
    def __init__(self, datasets):
        self.data_list = datasets

    def __len__(self):
        return len(self.data_list)

    def __getitem__(self, index):
        return self.data_list[index]


class StreamDataset(IterableDataset):
    def __len__(self):
        return 2


class UnsizedDataset(Dataset):
    def __len__(self):
        raise RuntimeError('no Runner')


@pytest.mark.parametrize(
    ('dataset', 'pattern'),
    [
        (dict(type=ListDataset, datasets=['a', 'b']), ''),
        (dict(type=StreamDataset), ''),
        (dict(type=UnsizedDataset), 'warning: .*not checked.*no Runner.*'),
    ],
)
def test_dataset_in_custom_format_is_not_stopped(dataset, pattern):
    cfg = make_config()
    cfg.train_dataloader.dataset = dataset
    assert re.fullmatch(pattern, get_report(cfg))


def test_subset_of_stock_classes():
    cfg = make_config(classes=('building', 'road'), img_suffix='.jpg', seg_map_suffix='.png')
    cfg.train_dataloader.dataset.type = cfg.val_dataloader.dataset.type = 'CityscapesDataset'
    assert load_class_names(cfg) == ('road', None, 'building')


def test_mosaic_needs_wrapper():
    mosaic = dict(type='RandomMosaic', prob=0.01, img_scale=(16, 16))
    cfg = make_config(mosaic)
    assert re.match('fault: .*pipeline.2 is RandomMosaic.*MultiImageMixDataset', get_report(cfg))
    inner = cfg.train_dataloader.dataset
    inner.pipeline, outer = inner.pipeline[:2], [mosaic | {'prob': 1.0}, inner.pipeline[3]]
    cfg.train_dataloader.dataset = dict(type='MultiImageMixDataset', dataset=inner, pipeline=outer)
    assert not get_report(cfg)


def test_mask_size():
    save_masks('train', MASK.repeat(2, 0).repeat(2, 1))
    assert re.match('fault: .*RandomCrop.*0.png is 48x32', get_report(make_config(CROP)))
    assert not get_report(make_config(RESIZE, CROP))
    save_masks('train', MASK.repeat(2, 0))
    assert re.match('fault: .*0.png is 24x32. Save each mask', get_report(make_config()))
    save_masks('train', MASK)
    save_masks('val', MASK.repeat(2, 0).repeat(2, 1))
    assert re.match('fault: .*IoUMetric at 48x32.*Save each mask', get_report(make_config()))


def test_evaluation_mask_must_not_be_resized():
    cfg = make_config()
    pipeline = cfg.val_dataloader.dataset.pipeline
    pipeline.insert(2, RESIZE)
    assert 'Move LoadAnnotations after' in get_report(cfg)
    pipeline[1:3] = pipeline[2], pipeline[1]
    assert load_class_names(cfg, 'val') == CLASSES


def test_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.new('RGB', (24, 16)).save('train/0.jpg', exif=exif)
    cfg = make_config(RESIZE)
    assert re.match('fault: .*0.jpg loads as 16x24.*color_ignore_orientation', get_report(cfg))
    cfg.train_dataloader.dataset.pipeline[0]['color_type'] = 'color_ignore_orientation'
    assert not get_report(cfg)


def test_padding_of_data_preprocessor():
    cfg = make_config()
    cfg.model.decode_head.ignore_index = 9
    assert re.match('fault: .*reaches the model with label 255.*seg_pad_val=9', get_report(cfg))
    cfg.model.data_preprocessor.seg_pad_val = 9
    assert not get_report(cfg)


class MergePlants:
    def __call__(self, results):
        return results | {'gt_seg_map': results['gt_seg_map'].clip(max=1)}


class HierarchicalHead(FCNHead):
    pass


def test_custom_code_may_change_class_count():
    cfg = make_config()
    cfg.model.decode_head.num_classes = 5
    assert 'num_classes is 5, but the dataset has 3' in get_report(cfg)
    cfg.model.decode_head.type = HierarchicalHead
    assert not get_report(cfg)
    cfg = make_config(dict(type=MergePlants))
    cfg.val_dataloader.dataset.pipeline.insert(2, dict(type=MergePlants))
    cfg.model.decode_head.num_classes = 2
    assert not get_report(cfg)


def test_class_weights_count_remapped_labels():
    with DefaultScope.overwrite_default_scope('mmseg'):
        _, counts = count_pixels(make_dataset('train', CROP, dict(type=MergePlants)))
    assert counts.tolist() == [[128, 256, 0]] * 2
