# The baseline on the BCCD blood cells: L1 loss and random RoIs, on frozen ImageNet features.
_base_ = ['../_base_/faster-rcnn_small.py', '../_base_/bccd.py']

model = dict(
    backbone=dict(
        frozen_stages=3,
        init_cfg=dict(checkpoint='hfhub://timm/resnet18.a1_in1k'),
    ),
    # mmdet's L1Loss returns NaN for the zero-area box in this dataset.
    roi_head=dict(bbox_head=dict(loss_bbox=dict(type='BoxCoordLoss', kind='l1'))),
    train_cfg=dict(rcnn=dict(sampler=dict(num=64))),
)

image = dict(type='LoadImageFromFile')
boxes = dict(type='LoadAnnotations')
resize = dict(type='Resize', scale=(256, 192), keep_ratio=True)
pack = dict(type='PackDetInputs')
train_dataloader = dict(
    batch_size=2,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        **_base_.bccd,
        ann_file='VOC2007/ImageSets/Main/train.txt',
        pipeline=[image, boxes, resize, dict(type='RandomFlip', prob=0.5), pack],
    ),
)
val_dataloader = dict(
    batch_size=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        **_base_.bccd,
        ann_file='VOC2007/ImageSets/Main/val.txt',
        test_mode=True,
        pipeline=[image, resize, boxes, pack],
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(iou_thrs=[0.5, 0.75])
test_evaluator = val_evaluator

train_cfg = dict(type='IterBasedTrainLoop', max_iters=300, val_interval=300)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=10),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=75),
]
