# The detector of `make demo`: from scratch, on the shapes that `mmloss_ext.demo.voc` generates.
_base_ = '../_base_/faster-rcnn_small.py'
data_root = 'data/shapes'

model = dict(
    backbone=dict(base_channels=16, frozen_stages=-1, norm_eval=False, init_cfg=None),
    neck=dict(in_channels=[16, 32, 64]),
    train_cfg=dict(
        rpn_proposal=dict(max_per_img=64),
        rcnn=dict(sampler=dict(_delete_=True, type='HardRoISampler', num=16)),
    ),
    test_cfg=dict(rpn=dict(max_per_img=32)),
)

load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
shapes = dict(
    type='XMLDataset',
    data_root=data_root,
    data_prefix=dict(sub_data_root='VOC2007/'),
    metainfo=dict(classes=('disc', 'square', 'triangle')),
)
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        **shapes,
        ann_file='VOC2007/ImageSets/Main/trainval.txt',
        pipeline=[*load, dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')],
    ),
)
val_dataloader = dict(
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        **shapes,
        ann_file='VOC2007/ImageSets/Main/test.txt',
        test_mode=True,
        pipeline=[*load, dict(type='Resize', scale_factor=1.0), dict(type='PackDetInputs')],
    ),
)
test_dataloader = val_dataloader

train_cfg = dict(type='IterBasedTrainLoop', max_iters=200, val_interval=200)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=10),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=100),
]
