import json
import pickle

import numpy as np
import pytest
import torch

from mmloss_ext import functional
from mmloss_ext.seg import HardPixelSampler, fuse_decode_heads
from tests.backends.pixel_reference import create_pixel_inputs
from tests.seg.helpers import LOSS_NAMES, build_head, build_module, run_step

LOGITS, LABELS = create_pixel_inputs(0, classes=3)


@pytest.mark.parametrize('name', LOSS_NAMES)
def test_rejects_out_of_range_label(name):
    labels = LABELS.clone()
    labels[1, 2, 3] = 7
    for decode_head in build_head(name), fuse_decode_heads(build_head(name)):
        with pytest.raises(ValueError, match='label 7, but there are 3 classes'):
            run_step(decode_head, LOGITS, labels)


@pytest.mark.parametrize(
    ('config', 'message'),
    [
        (dict(type='SoftDiceLoss', loss_name='dice'), "loss_name='dice'.*out of the total"),
        (dict(type='SoftDiceLoss', loss_name='Loss_dice'), "loss_name='Loss_dice'"),
        (dict(type='SoftDiceLoss', kind='iou'), "kind='iou'.*'jaccard'"),
        (dict(type='SoftDiceLoss', fp_weight=0.2), "kind='tversky'"),
        (dict(type='SoftDiceLoss', activate=True), "no option 'activate'.*_delete_"),
        (dict(type='OhemCELoss', thres=0.9), "no option 'thres'.*thresh"),
        (dict(type='OhemCELoss', thresh=1.5), 'thresh=1.5'),
        (dict(type='OhemCELoss', min_kept=1e5), 'min_kept=100000.0 must be an int'),
        (dict(type='OhemCELoss', edge_weight=2), 'edge_weight=2 would do nothing'),
        (dict(type='OhemCELoss', min_kept=-1), 'min_kept=-1'),
        (dict(type='OhemCELoss', min_kept=0, thresh=None), 'keeps no pixel'),
        (dict(type='OhemCELoss', loss_weight=float('nan')), 'loss_weight=nan'),
        (dict(type='PixelFocalLoss', gamma='2'), "gamma='2'"),
        (dict(type='PixelFocalLoss', class_weight=[1, -1]), r'class_weight\[1\]=-1'),
        (dict(type='PixelFocalLoss', class_weight='missing.npy'), "'missing.npy' is not a file"),
        (dict(type='PixelGHMLoss', reduction='max'), "reduction='max'"),
    ],
)
def test_rejects_invalid_option_at_construction(config, message):
    with pytest.raises(ValueError, match=message):
        build_module(**config)


@pytest.mark.parametrize(
    ('arguments', 'options', 'message'),
    [
        ((LOGITS, LABELS[:1]), {}, 'do not match'),
        ((LOGITS, LABELS[:, 0]), {}, 'do not match'),
        ((LOGITS.flatten(2), LABELS.flatten(1)), {}, 'Only images and volumes'),
        ((LOGITS, LABELS + 0.5), {}, 'integer-valued'),
        ((LOGITS.long(), LABELS), {}, 'must be floats'),
        ((LOGITS, LOGITS * 0 + 2), {}, 'soft target 2'),
        ((LOGITS, LABELS, torch.ones(2, 5, 7)), {}, r'weight has shape \(2, 5, 7\)'),
        ((LOGITS, LABELS), {'class_weight': [1, 2]}, 'has 2 values, expected 3'),
        ((LOGITS, LABELS), {'reduction': 'sum', 'avg_factor': 2}, 'avg_factor'),
    ],
)
def test_rejects_invalid_call_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        functional.pixel_cross_entropy(*arguments, **options)


def test_rejects_incompatible_combinations():
    with pytest.raises(ValueError, match='PointHead never calls a sampler'):
        build_head(
            'OhemCELoss',
            type='PointHead',
            in_channels=[8],
            in_index=[0],
            sampler=dict(type='HardPixelSampler'),
        )
    with pytest.raises(ValueError, match='only ranks top-k'):
        HardPixelSampler(class_weight=[1, 2])
    with pytest.raises(ValueError, match='needs two classes, not 3'):
        functional.lovasz_iou_loss(LOGITS, LABELS, hinge=True)
    with pytest.raises(ValueError, match='no soft targets'):
        functional.lovasz_iou_loss(LOGITS, LOGITS.softmax(1))
    with pytest.raises(ValueError, match='list of 2 losses'):
        run_step(
            fuse_decode_heads(build_head('OhemCELoss', type='DDRHead')), (LOGITS, LOGITS), LABELS
        )


def test_accepts_inherited_use_sigmoid_false():
    inherited = build_module(type='OhemCELoss', use_sigmoid=False, loss_weight=1.0)
    assert inherited(LOGITS, LABELS) == functional.ohem_cross_entropy(LOGITS, LABELS)


WEIGHTS = [0.5, 2.0, 1.0]
FILES = {
    'a.json': json.dumps(WEIGHTS).encode(),
    'bom.JSON': b'\xef\xbb\xbf[0.5,\r\n 2, 1]\r\n',
    'column.txt': b'0.5\r\n2\r\n\r\n1e0\r\n',
    'row.csv': b'"0.5";"2";"1"\n',
    'a.yaml': b'- 0.5\n- 2\n- 1\n',
    'a.pkl': pickle.dumps(np.array(WEIGHTS)),
}


@pytest.mark.parametrize('name', [*FILES, 'a.npy'])
def test_reads_class_weights_from_file(name, tmp_path):
    path = tmp_path / name
    if name in FILES:
        path.write_bytes(FILES[name])
    else:
        np.save(path, WEIGHTS)
    loss = build_module(type='PixelCrossEntropyLoss', class_weight=str(path))
    assert loss(LOGITS, LABELS) == functional.pixel_cross_entropy(
        LOGITS, LABELS, class_weight=WEIGHTS
    )


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('road,0.5\ncar,2', "'road'"),
        ('0,5\n2,0', 'one row or one column'),
        ('0,5;2;1', 'decimal points'),
    ],
)
def test_rejects_ambiguous_class_weight_file(text, message, tmp_path):
    (tmp_path / 'weights.csv').write_text(text)
    with pytest.raises(ValueError, match=message):
        build_module(type='PixelCrossEntropyLoss', class_weight=tmp_path / 'weights.csv')


@pytest.mark.parametrize('container', [list, torch.tensor])
def test_rejects_sigmoid_alpha_above_one(container):
    logits, labels = torch.zeros(1, 2, 3, 3), torch.zeros(1, 3, 3).long()
    with pytest.raises(ValueError, match=r'alpha\[1\]=2.0 .* at most 1'):
        functional.pixel_focal_loss(logits, labels, use_sigmoid=True, alpha=container([0.5, 2.0]))
