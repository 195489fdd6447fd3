# The segmentor of `make demo`: from scratch, on the scenes from `mmloss_ext.demo.cityscapes`.
_base_ = '../_base_/fpn_small.py'
data_root = 'data/streets'

model = dict(
    backbone=dict(stem_channels=16, base_channels=16, frozen_stages=-1, init_cfg=None),
    neck=dict(in_channels=[16, 32]),
    decode_head=dict(num_classes=19, loss_decode=dict(type='OhemCELoss')),
)

load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
streets = dict(type='CityscapesDataset', data_root=data_root)
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        **streets,
        data_prefix=dict(img_path='leftImg8bit/train', seg_map_path='gtFine/train'),
        pipeline=[*load, dict(type='RandomFlip', prob=0.5), dict(type='PackSegInputs')],
    ),
)
test_pipeline = [*load, dict(type='PackSegInputs')]
val_dataloader = dict(
    batch_size=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        **streets,
        data_prefix=dict(img_path='leftImg8bit/val', seg_map_path='gtFine/val'),
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
