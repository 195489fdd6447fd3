"""The hook through `mmloss train`, then `mmloss show` and `mmloss list`."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from mmengine.registry import MODELS, init_default_scope
from mmengine.runner import CheckpointLoader
from PIL import Image

from mmloss_ext.integration.scopes import FRAMEWORKS
from mmloss_ext.monitor import MiningHook, hook, inference, visualization
from mmloss_ext.monitor.renderer import PANEL_WIDTH
from mmloss_ext.registry import list_registered_classes
from mmloss_ext.runs.launch import load_config
from mmloss_ext.seg import OhemCELoss
from tests.seg.helpers import ROOT

pytestmark = pytest.mark.usefixtures('torch_backend')
SEG_CONFIG = ROOT / 'configs/seg/demo/fpn_ohem_streets.py'
DET_CONFIG = ROOT / 'configs/det/demo/faster-rcnn_ohem_shapes.py'


def make_short_run_options(data):
    schedule = ['train_cfg.max_iters=3', 'default_hooks.logger.interval=2', 'param_scheduler=None']
    return [
        *schedule,
        'val_cfg=None',
        'val_dataloader=None',
        'val_evaluator=None',
        f'data_root={data}',
    ]


def run_training(mmloss, config, data, work_directory, *options):
    mmloss(
        'train',
        config,
        '--work-dir',
        work_directory,
        '--cfg-options',
        *make_short_run_options(data),
        *options,
    )
    return next(work_directory.glob('*/*.log')).read_text()


@pytest.mark.parametrize(
    ('config', 'data', 'key'),
    [(SEG_CONFIG, 'streets', 'decode.ohem.kept'), (DET_CONFIG, 'shapes', 'roi.kept')],
)
def test_train_logs_statistics_and_show_ranks_images(config, data, key, mmloss, request, tmp_path):
    data = request.getfixturevalue(data)
    log = run_training(mmloss, config, data, tmp_path, 'default_hooks.mining.draw_interval=3')
    scalars = next(tmp_path.glob('*/vis_data/scalars.json')).read_text().splitlines()
    [logged] = (record for record in map(json.loads, scalars) if 'loss' in record)
    assert f'{key}: {logged[key]:.4f}' in log and 0 < logged[key] <= 1
    terms = [value for name, value in logged.items() if 'loss_' in name]
    assert logged['loss'] == pytest.approx(sum(terms))
    if config == SEG_CONFIG:
        assert f'{key} by class  road: ' in log and f'"{key}/sky"' in scalars[0]
    image_names = sorted(path.name for path in tmp_path.glob('*/vis_data/vis_image/*'))
    assert image_names == ['mining_0_3.png', 'mining_1_3.png']

    output_directory = tmp_path / 'show'
    options = [
        '--limit',
        4,
        '--top',
        1,
        '--out-dir',
        output_directory,
        '--cfg-options',
        f'data_root={data}',
    ]
    mmloss('show', config, tmp_path / 'iter_3.pth', *options)
    ranking = json.loads((output_directory / 'ranking.json').read_text())
    losses = [entry['loss'] for entry in ranking]
    assert losses == sorted(set(losses), reverse=True) and len(losses) == 4
    [image_path] = output_directory.glob('01_*.png')
    assert image_path.stem[3:] in ranking[0]['image']
    assert Image.open(image_path).width // PANEL_WIDTH == 3

    mmloss('show', config, tmp_path / 'iter_3.pth', *options[2:], '--limit', 1)
    assert json.loads((output_directory / 'earlier/1/ranking.json').read_text()) == ranking
    assert (output_directory / 'earlier/1' / image_path.name).exists() and len(
        list(output_directory.glob('*.png'))
    ) == 1

    with pytest.raises(SystemExit, match=r'does not match the config.*neck'):
        mmloss('show', config, tmp_path / 'iter_3.pth', *options, 'model.neck.out_channels=8')


def test_nan_loss_logs_image_paths_once(mmloss, streets, tmp_path, monkeypatch):
    batches = []
    original = OhemCELoss.forward_batch
    monkeypatch.setattr(
        OhemCELoss,
        'forward_batch',
        lambda *args: original(*args) * (torch.nan if batches[1:] else 1),
    )
    monkeypatch.setattr(
        MiningHook,
        'before_train_iter',
        lambda *_, data_batch, **__: batches.append(data_batch['data_samples']),
    )
    log = run_training(mmloss, SEG_CONFIG, streets, tmp_path)
    current, previous = ('\n'.join(sample.img_path for sample in batches[i]) for i in (1, 0))
    assert f'loss at iteration 2: loss=nan, decode.loss_ohem=nan. Images:\n{current}\n' in log
    assert f'may be the cause:\n{previous}\n' in log and log.count('Non-finite loss') == 1


def build_untrained_model(cfg, monkeypatch):
    init_default_scope(cfg.default_scope)
    weights = MODELS.build(cfg.model).state_dict()
    monkeypatch.setattr(CheckpointLoader, 'load_checkpoint', lambda *_: weights)
    return inference.build_model(cfg, '')


def test_visualization_aligns_image_and_mined_pixels(streets, monkeypatch):
    mining = dict(thresh=None, min_kept=0.3, loss_name='loss_$x^$')
    cfg = load_config(SEG_CONFIG, {'data_root': streets, 'model.decode_head.loss_decode': mining})
    model = build_untrained_model(cfg, monkeypatch)
    item = inference.build_dataset(cfg, 'val')[0]
    recording = inference.record_image(model, item, cfg)
    grid = visualization.draw_step(recording, 0).astype(int)
    size = PANEL_WIDTH, PANEL_WIDTH // 2
    image, mined = grid[-size[1] :, : size[0]], grid[-size[1] :, -size[0] :]
    stored_image = Image.open(item['data_samples'].img_path).resize(size, Image.BILINEAR)
    assert np.abs(image - np.array(stored_image)).mean() < 3
    kept = next(iter(recording.pixel_selections.values())).kept[0].numpy()
    rows, columns = (
        ((np.arange(n) + 0.5) * size[0] / kept.shape[1]).astype(int) for n in kept.shape
    )
    assert ((mined[..., 0] > mined[..., 1] + 50)[rows][:, columns] == kept).all()


@pytest.mark.parametrize(
    'validation',
    [
        {'model.test_cfg': dict(mode='slide', crop_size=(32, 32), stride=(21, 21))},
        {'model.data_preprocessor.test_cfg': dict(size_divisor=4)},
    ],
)
def test_show_scores_validation_logits(validation, streets, monkeypatch):
    """A UNet rejects 63 x 127 images without sliding windows or padding."""
    stages = dict(num_stages=2, strides=(1, 1), enc_num_convs=(1, 1), enc_dilations=(1, 1))
    stages |= dict(dec_num_convs=(1,), dec_dilations=(1,), downsamples=(True,))
    head = dict(type='FCNHead', in_channels=4, channels=4, num_classes=19, _delete_=True)
    unet = {
        'model.backbone': dict(_delete_=True, type='UNet', base_channels=4, **stages),
        'model.neck': None,
        'model.decode_head': head | dict(loss_decode=dict(type='PixelCrossEntropyLoss')),
        'model.data_preprocessor.size': (32, 32),
        'model.data_preprocessor.size_divisor': None,
    }
    cfg = load_config(SEG_CONFIG, {'data_root': streets} | unet | validation)
    cfg.val_dataloader.dataset.pipeline.insert(1, dict(type='Resize', scale=(127, 63)))
    model = build_untrained_model(cfg, monkeypatch)
    item = inference.build_dataset(cfg, 'val')[0]
    labels = item['data_samples'].gt_sem_seg.data.clone()
    item['data_samples'].set_metainfo({'ori_shape': (63, 127)})
    [result] = model.val_step(copy.deepcopy(pseudo_collate([item])))
    expected = F.cross_entropy(result.seg_logits.data[None], labels, ignore_index=255)
    losses = inference.compute_image_losses(model, copy.deepcopy(item), cfg)
    assert losses['loss'] == pytest.approx(expected.item(), rel=1e-5)
    grid = visualization.draw_step(inference.record_image(model, item, cfg), 0)
    assert grid.shape[1] // PANEL_WIDTH == 2


def test_dataset_resizes_boxes_with_image(shapes):
    init_default_scope('mmdet')
    boxes = []
    for factor in 1.0, 2.0:
        resize = {'val_dataloader.dataset.pipeline.2.scale_factor': factor}
        cfg = load_config(DET_CONFIG, {'data_root': shapes} | resize)
        pipeline = cfg.val_dataloader.dataset.pipeline
        pipeline[1:3] = pipeline[2:0:-1]  # as in stock configs: resize, then load the labels
        item = inference.build_dataset(cfg, 'train')[0]
        boxes.append(item['data_samples'].gt_instances.bboxes.tensor)
    assert len(boxes[0]) and torch.equal(2 * boxes[0], boxes[1])


def test_list_describes_every_registered_class(mmloss, capsys):
    mmloss('list')
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    for framework in FRAMEWORKS:
        for _, cls in list_registered_classes(framework):
            summary = cls.__doc__.partition('\n')[0]
            assert summary.endswith('.') and summary in lines[cls.__name__]
            assert framework[2:] in lines[cls.__name__].removesuffix(summary)


PURE_PYTHON_CONFIG = """
from mmcv.transforms import LoadImageFromFile
from mmengine.dataset import DefaultSampler
from mmseg.datasets import CityscapesDataset, LoadAnnotations, PackSegInputs
from mmseg.models import EncoderDecoder, FCNHead, ResNet, SegDataPreProcessor
from torch.optim import SGD

from mmloss_ext.seg import OhemCELoss

default_scope = None
data_root = 'data'
one_stage = dict(num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,))
model = dict(
    type=EncoderDecoder,
    data_preprocessor=dict(type=SegDataPreProcessor, size_divisor=8),
    backbone=dict(type=ResNet, depth=18, stem_channels=8, base_channels=8, **one_stage),
    decode_head=dict(
        type=FCNHead, in_channels=8, channels=8, num_classes=19, loss_decode=dict(type=OhemCELoss)
    ),
)
load = [dict(type=LoadImageFromFile), dict(type=LoadAnnotations)]
train_dataloader = val_dataloader = dict(
    sampler=dict(type=DefaultSampler),
    dataset=dict(
        type=CityscapesDataset,
        data_root=data_root,
        data_prefix=dict(img_path='leftImg8bit/val', seg_map_path='gtFine/val'),
        pipeline=[*load, dict(type=PackSegInputs)],
    ),
)
optim_wrapper = dict(optimizer=dict(type=SGD, lr=0.01))
train_cfg = dict(by_epoch=False)
log_processor = dict(by_epoch=False)
default_hooks = dict(
    logger=dict(type='LoggerHook'), checkpoint=dict(type='CheckpointHook', by_epoch=False)
)
"""


def test_commands_accept_pure_python_config(mmloss, streets, tmp_path, capsys):
    config = tmp_path / 'importing.py'
    config.write_text(PURE_PYTHON_CONFIG)
    log = run_training(mmloss, config, streets, tmp_path / 'run')
    assert 'decode.ohem.kept: ' in log and 'FusedLossHook' in log
    data = '--cfg-options', f'data_root={streets}'
    mmloss(
        'show',
        config,
        tmp_path / 'run/iter_3.pth',
        '--top',
        1,
        '--out-dir',
        tmp_path,
        *data,
    )
    assert len(list(tmp_path.glob('01_*.png'))) == 1
    resume_options = (
        '--resume',
        '--cfg-options',
        *make_short_run_options(streets),
        'train_cfg.max_iters=4',
    )
    mmloss('train', config, '--work-dir', tmp_path / 'run', *resume_options)
    assert (tmp_path / 'run/iter_4.pth').exists()
    mmloss('class-weights', config, *data)
    assert 'class_weight=[' in capsys.readouterr().out


def test_batch_without_samples_has_no_paths():
    assert hook._list_image_paths({'inputs': [], 'data_samples': None}) == []


@pytest.mark.parametrize(
    'box',
    [
        [8, 14, 12, 26],
        [10, 20, 12, 4, math.pi / 2],  # center, size and angle
        [10, 14, 12, 20, 10, 26, 8, 20],  # four vertices
    ],
)
def test_converts_rotated_boxes_to_enclosing_boxes(box):
    boxes = inference.get_horizontal_boxes(torch.tensor([box]))
    torch.testing.assert_close(boxes, torch.tensor([[8.0, 14, 12, 26]]))
