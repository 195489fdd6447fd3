"""Label validation on tiny datasets, each with at most one error."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from mmengine import Config
from PIL import Image

from mmloss_ext.check import check_labels, labels, require_data, require_labels

BINARY = np.eye(4, dtype=np.uint8)
PIPELINE = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
SPLIT_LIST = 'list.txt'


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(directory, count):
    Path(directory).mkdir(exist_ok=True)
    for index in range(count):
        Image.new('RGB', (4, 4)).save(f'{directory}/{index}.jpg')
    Path(SPLIT_LIST).write_text(''.join(f'{index}\n' for index in range(count)))


def make_config(scope, model, **dataset):
    dataset = dict(pipeline=PIPELINE, metainfo=dict(classes=('cat', 'dog'))) | dataset
    return Config(dict(default_scope=scope, model=model, train_dataloader=dict(dataset=dataset)))


def create_mask_dataset(*masks, head=(), **options):
    write_images('files', len(masks))
    for index, mask in enumerate(masks):
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(
            f'files/{index}.png'
        )
    data_prefix = dict(img_path='files', seg_map_path='files')
    model = dict(decode_head=dict(num_classes=2) | dict(head))
    return make_config('mmseg', model, type='BaseSegDataset', data_prefix=data_prefix, **options)


def get_exit_message(cfg):
    try:
        require_data(cfg, ['train'])
        require_labels(cfg, ['train'])
    except SystemExit as error:
        return str(error)
    return ''


@pytest.mark.parametrize(
    ('mask', 'options', 'message'),
    [
        (BINARY * 255, {}, r'0\.png, contain only 0 and 255.*save the masks with 0 and 1'),
        (BINARY.astype(np.uint16) * 65535, {}, 'contain only 0 and 255'),
        (BINARY * 255, dict(head=dict(num_classes=1)), 'contain only 0 and 255'),
        (BINARY * 255, dict(head=dict(ignore_index=9)), r'label 255.*with 0 and 1'),
        (BINARY * 255, dict(reduce_zero_label=True), r'contain only 255.*reduce_zero_label=False'),
        (BINARY, dict(reduce_zero_label=True), 'reduce_zero_label=False'),
        (np.dstack([BINARY] * 3), {}, r'0\.png has 3 channels'),
        (np.dstack([BINARY] * 4), {}, r'0\.png has 4 channels'),
        (BINARY + 1, {}, r'0\.png contains label 2, expected 0 to 1.*reduce_zero_label'),
        (BINARY.astype(np.uint16) * 257, {}, r'0\.png contains label 257'),
        (BINARY, dict(head=dict(num_classes=19)), 'num_classes is 19, but the dataset has 2'),
    ],
)
def test_reports_invalid_mask_with_hint(mask, options, message):
    assert re.search(message, get_exit_message(create_mask_dataset(mask, **options)))


class ToBinary:
    def __call__(self, results):
        return results | {'gt_seg_map': results['gt_seg_map'] // 255}


def to_palette_image(mask):
    image = Image.fromarray(mask)
    image.putpalette([9, 9, 9, 200, 0, 0])
    return image


@pytest.mark.parametrize(
    ('masks', 'options'),
    [
        ([to_palette_image(BINARY), BINARY.astype(bool), BINARY.astype(np.uint16)], {}),
        ([255 - BINARY * 255, 255 - BINARY * 254, BINARY * 0 + 255], {}),  # scribbles
        ([BINARY * 255] * 40 + [BINARY], {}),  # a rare class among mostly ignored masks
        ([BINARY + 1], dict(reduce_zero_label=True)),
        ([BINARY, BINARY * 9], dict(head=dict(ignore_index=9, num_classes=1))),
        (
            [BINARY * 255],
            dict(pipeline=[*PIPELINE, dict(type=ToBinary), dict(type='PackSegInputs')]),
        ),
        ([BINARY, BINARY * 7], dict(indices=1)),
    ],
)
def test_accepts_valid_masks(masks, options, monkeypatch):
    monkeypatch.setattr(labels, '_SAMPLE_SECONDS', 0)
    assert not get_exit_message(create_mask_dataset(*masks, **options))


def test_skips_format_only_split():
    cfg = create_mask_dataset(BINARY * 0 + 255)
    cfg.test_dataloader, cfg.test_evaluator = cfg.train_dataloader, dict(type='IoUMetric')
    assert 'contain only 255' in check_labels(cfg, ['test'])[0].message
    cfg.test_evaluator.format_only = True
    assert not check_labels(cfg, ['test'])


def test_train_samples_labels_and_check_reads_all(mmloss, monkeypatch, capsys):
    monkeypatch.setattr(labels, '_SAMPLE_SECONDS', 0)
    cfg = create_mask_dataset(*[BINARY] * 40)
    read_paths = []
    with monkeypatch.context() as patch:
        patch.setattr(
            'mmloss_ext.check.seg_labels._require_uint8_labels',
            lambda path, _: read_paths.append(path),
        )
        assert not get_exit_message(cfg) and len(set(read_paths)) == 4
    Path('files/2.png').write_text('truncated')
    Path('files/3.png').unlink()
    cfg.dump('config.py')
    with pytest.raises(SystemExit):
        mmloss('check', 'config.py', '--data')
    output, progress = capsys.readouterr()
    assert (
        '2.png cannot be loaded' in output and "3.png' is missing" in output and '100%' in progress
    )
    create_mask_dataset(BINARY * 255, ann_file=SPLIT_LIST).dump('config.py')
    for command in ['train'], ['class-weights']:
        with pytest.raises(SystemExit, match='contain only 0 and 255'):
            mmloss(*command, 'config.py')


def create_voc_dataset(*objects, classes=2, **options):
    write_images('JPEGImages', len(objects))
    Path('Annotations').mkdir(exist_ok=True)
    for index, (name, right) in enumerate(objects):
        box = f'<xmin>2</xmin><ymin>1</ymin><xmax>{right}</xmax><ymax>3</ymax>'
        text = (
            f'<annotation><object><name>{name}</name><bndbox>{box}</bndbox></object></annotation>'
        )
        Path(f'Annotations/{index}.xml').write_text(text)
    model = dict(roi_head=dict(bbox_head=[dict(num_classes=classes)]))
    return make_config('mmdet', model, type='XMLDataset', ann_file=SPLIT_LIST, **options)


@pytest.mark.parametrize('task', ['seg', 'det'])
@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (b'0\r\n', ''),
        (b'\xef\xbb\xbf0\n', 'list.txt starts with a byte order mark'),
        ('0\n'.encode('utf-16'), 'list.txt is not UTF-8'),
        ('0\n'.encode('utf-16-le'), 'list.txt is not UTF-8'),
        (b'0\n\n', 'list.txt, line 2 is blank'),
        (b'', 'list.txt is empty'),
        (b'0\n0.jpg\n', 'correct its entry in list.txt'),
    ],
)
def test_validates_split_list(task, content, message):
    cfg = (
        create_mask_dataset(BINARY, ann_file=SPLIT_LIST)
        if task == 'seg'
        else create_voc_dataset(('cat', 3))
    )
    Path(SPLIT_LIST).write_bytes(content)
    assert message in get_exit_message(cfg) if message else not get_exit_message(cfg)


@pytest.mark.parametrize(
    ('objects', 'options', 'message'),
    [
        ([('cat', 3), ('Cat', 3)], {}, r"1\.xml has an object of class 'Cat'.*expects 'cat'"),
        ([('cat', 3), ('dogs', 3)], {}, r"1\.xml has an object of class 'dogs'.*expects 'dog'"),
        ([('fish', 3)], {}, r"no object has one of the classes.*0\.xml.*\['fish'\]"),
        ([('cat', 1)], {}, r'0\.xml has a box of width -1'),
        ([('cat', '2,5')], {}, r"0\.xml is not a valid VOC annotation.*'2,5'"),
        ([('<cat', 3)], {}, r'0\.xml is not a valid VOC annotation.*line 1'),
        ([('cat', 3)], dict(classes=80), r'bbox_head\.0\.num_classes is 80'),
        ([('cat', 3)], dict(metainfo=dict(classes='cat')), 'with the comma'),
    ],
)
def test_reports_invalid_voc_annotation(objects, options, message):
    assert re.search(message, get_exit_message(create_voc_dataset(*objects, **options)))


def test_accepts_class_subset_and_empty_box():
    [finding] = check_labels(create_voc_dataset(('cat', 2), ('dog', 3), ('fish', 3)), ['train'])
    assert not finding.is_fault and "['fish'] count as background" in finding.message


@pytest.mark.parametrize(
    ('change', 'encoding', 'message'),
    [
        ({}, 'utf-8', ''),
        ({}, 'utf-8-sig', 'coco.json starts with a byte order mark'),
        ({'category_id': 0}, 'utf-8', 'coco.json (image 7) has category_id 0'),
        ({'category_id': 2}, 'utf-8', "class 'Dog'"),
        ({'bbox': [0.1, 0.1, 0.5, 0.5]}, 'utf-8', 'coordinates in pixels'),
        ({'bbox': [1, 1]}, 'utf-8', 'coco.json (image 7) is not a valid COCO annotation'),
    ],
)
def test_validates_coco_annotations(change, encoding, message):
    write_images('files', 1)
    content = dict(
        images=[dict(id=7, file_name='0.jpg', width=4, height=4)],
        annotations=[dict(id=1, image_id=7, category_id=1, bbox=[0, 0, 2, 2], area=4) | change],
        categories=[dict(id=1, name='cat'), dict(id=2, name='Dog')],
    )
    Path('coco.json').write_text(json.dumps(content), encoding)
    cfg = make_config(
        'mmdet', {}, type='CocoDataset', ann_file='coco.json', data_prefix={'img': 'files'}
    )
    assert message in get_exit_message(cfg) if message else not get_exit_message(cfg)
