"""Tiny configs and data, for tests that train many variants."""

import copy
import json
from pathlib import Path
from uuid import uuid4

import cv2
import numpy as np
from mmengine.config import Config

from mmloss_ext.runs import launch

IMAGE_COUNT = 3
BOX = 8, 8, 28, 28
CLASSES = 'nut', 'bolt'


def write_tiny_data(root):
    """Images of 64 x 64 pixels, which are red but for a green square of class 1 at `BOX`."""
    random_generator = np.random.default_rng(0)
    mask = np.zeros((64, 64), 'uint8')
    mask[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 1
    for name in 'images', 'masks':
        (root / name).mkdir()
    images, annotations = [], []
    for index in range(IMAGE_COUNT):
        rgb = np.eye(3)[mask] * 180 + random_generator.integers(40, size=(64, 64, 3))
        path = f'{root}/images/{index}'
        cv2.imwrite(f'{root}/masks/{index}.png', mask)
        cv2.imwrite(f'{path}.png', rgb[..., ::-1].astype('uint8'))
        bgra = np.dstack([rgb[..., ::-1], mask + 90]).astype('uint16') * 40
        cv2.imwrite(f'{path}.tif', bgra, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
        np.save(f'{path}.npy', np.dstack([rgb, rgb[..., 1:]]).astype('float32'))
        image = dict(id=index, file_name=f'images/{index}.png', width=64, height=64)
        images.append(image | dict(video_id=1, frame_id=index))
        shape = dict(bbox=[8, 8, 20, 20], area=400, segmentation=[[8, 8, 28, 8, 28, 28, 8, 28]])
        ids = dict(id=index + 1, image_id=index, category_id=2, instance_id=1)
        annotations.append(shape | ids | dict(iscrowd=0))
    categories = [dict(id=index, name=name) for index, name in enumerate(CLASSES, 1)]
    for name, objects in ('boxes', annotations), ('unlabeled', []), ('sparse', annotations[:1]):
        content = dict(info={}, images=images, annotations=objects, categories=categories)
        (root / f'{name}.json').write_text(json.dumps(content))
    (root / 'identities.txt').write_text('0.png 0\n1.png 1\n2.png 1\n')


NORMALIZATION = dict(mean=[128] * 3, std=[64] * 3)
BACKBONE = dict(type='ResNet', depth=18, stem_channels=4, base_channels=4, num_stages=1)
BACKBONE |= dict(strides=(1,), dilations=(1,), out_indices=(0,))
LOAD_IMAGE, LOAD_LABELS = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')
RESIZE, PACK_BOXES = dict(type='Resize', scale_factor=1.0), dict(type='PackDetInputs')
PACK_MAPS = dict(type='PackSegInputs')
SEG_DATASET = dict(
    type='BaseSegDataset',
    data_root='data',
    serialize_data=False,  # it runs the garbage collector, which is slow
    img_suffix='.png',
    data_prefix=dict(img_path='images', seg_map_path='masks'),
    metainfo=dict(classes=CLASSES),
    pipeline=[LOAD_IMAGE, LOAD_LABELS, PACK_MAPS],
)
DET_DATASET = dict(
    type='CocoDataset',
    data_root='data',
    serialize_data=False,
    ann_file='boxes.json',
    data_prefix=dict(img=''),
    metainfo=dict(classes=CLASSES),
    pipeline=[LOAD_IMAGE, LOAD_LABELS, RESIZE, PACK_BOXES],
)
SEGMENTOR = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(type='SegDataPreProcessor', size_divisor=8, **NORMALIZATION),
    backbone=BACKBONE,
    decode_head=dict(
        type='FCNHead',
        in_channels=4,
        channels=4,
        num_classes=2,
        loss_decode=dict(type='OhemCELoss'),
    ),
    test_cfg=dict(mode='whole'),
)
ASSIGNER = dict(type='MaxIoUAssigner', pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0.3)
SAMPLER = dict(type='RandomSampler', num=8, pos_fraction=0.5)
NMS = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=4)
ROI_EXTRACTOR = dict(
    type='SingleRoIExtractor',
    out_channels=4,
    featmap_strides=[4],
    roi_layer=dict(type='RoIAlign', output_size=3, sampling_ratio=0),
)
DET_PREPROCESSOR = dict(type='DetDataPreprocessor', bgr_to_rgb=True, **NORMALIZATION)
DETECTOR = dict(
    type='FasterRCNN',
    data_preprocessor=DET_PREPROCESSOR,
    backbone=BACKBONE,
    rpn_head=dict(
        type='RPNHead',
        in_channels=4,
        feat_channels=4,
        anchor_generator=dict(type='AnchorGenerator', scales=[5], ratios=[1.0], strides=[4]),
    ),
    roi_head=dict(
        type='StandardRoIHead',
        bbox_roi_extractor=ROI_EXTRACTOR,
        bbox_head=dict(
            type='Shared2FCBBoxHead',
            in_channels=4,
            fc_out_channels=8,
            roi_feat_size=3,
            num_classes=2,
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=ASSIGNER,
            sampler=SAMPLER | dict(add_gt_as_proposals=False),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rcnn=dict(assigner=ASSIGNER, sampler=SAMPLER, pos_weight=-1),
    ),
    test_cfg=dict(rpn=dict(nms_pre=20, min_bbox_size=0, **NMS), rcnn=dict(score_thr=0.05, **NMS)),
)
RUNTIME = dict(
    train_cfg=dict(type='IterBasedTrainLoop', max_iters=1, val_interval=1),
    val_cfg=dict(type='ValLoop'),
    optim_wrapper=dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0.01)),
    log_processor=dict(by_epoch=False),
    randomness=dict(seed=0),
    default_hooks=dict(
        checkpoint=dict(type='CheckpointHook', by_epoch=False),
        logger=dict(type='LoggerHook', interval=1, log_metric_by_epoch=False),
        mining=dict(draw_interval=1, draw_images=1),
        val_loss=dict(type='ValidationLossHook'),
    ),
    visualizer=dict(type='Visualizer', vis_backends=[dict(type='LocalVisBackend')]),
    launcher='none',
)


def make_config(scope, model, train_dataset, val_dataset, evaluator, **train_loader):
    train_loader = dict(batch_size=2, sampler=dict(type='InfiniteSampler')) | train_loader
    val_sampler = dict(type='DefaultSampler', shuffle=False)
    return RUNTIME | dict(
        default_scope=scope,
        model=model,
        train_dataloader=dict(dataset=train_dataset, **train_loader),
        val_dataloader=dict(dataset=val_dataset, sampler=val_sampler),
        val_evaluator=evaluator,
    )


def make_seg_config(dataset=SEG_DATASET, val_dataset=SEG_DATASET, model=SEGMENTOR):
    return make_config('mmseg', model, dataset, val_dataset, dict(type='IoUMetric'))


def make_det_config(dataset=DET_DATASET, val_dataset=DET_DATASET, model=DETECTOR, **train_loader):
    evaluator = dict(type='CocoMetric', ann_file='data/boxes.json')
    return make_config('mmdet', model, dataset, val_dataset, evaluator, **train_loader)


def build_tiny_runner(config, overrides=None):
    """A Runner with the default hooks of `mmloss train`, in a new work directory."""
    if not isinstance(config, Config):
        config = Config(copy.deepcopy(config))
    config.merge_from_dict(overrides or {})
    config.work_dir = config.experiment_name = uuid4().hex
    launch.add_default_hooks(config)
    return launch.build_runner(config)


def read_log(runner):
    return next(Path(runner.log_dir).glob('*.log')).read_text()
