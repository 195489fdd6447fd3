# Adaptation layers on three frozen stages of an ImageNet ResNet-18, for one CPU core.
_base_ = ['../det/_base_/bccd.py', '../det/_base_/short_runtime.py']

model = dict(
    type='PatchClassifier',
    backbone=dict(
        type='ResNet',
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(2,),
        init_cfg=dict(type='Pretrained', checkpoint='hfhub://timm/resnet18.a1_in1k'),
    ),
    in_channels=256,
    hidden_channels=512,
    num_classes=3,
    patch_size=48,
    # Sides of 240, 120 and 80 pixels suit white cells, red cells and platelets.
    patches=dict(scales=[2, 4, 6]),
    background_fraction=0.1,
)

# In a test pipeline, a Resize would go before LoadAnnotations.
load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
pack = dict(type='PackDetInputs')
train_dataloader = dict(
    batch_size=2,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        **_base_.bccd, ann_file='VOC2007/ImageSets/Main/train.txt', pipeline=[*load, flip, pack]
    ),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        **_base_.bccd,
        ann_file='VOC2007/ImageSets/Main/test.txt',
        test_mode=True,
        pipeline=[*load, pack],
    ),
)
test_evaluator = dict(type='PatchAPMetric')
test_cfg = dict(type='TestLoop')

train_cfg = dict(type='IterBasedTrainLoop', max_iters=200)
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='AdamW', lr=2e-3, weight_decay=0.01))
param_scheduler = [dict(type='CosineAnnealingLR', by_epoch=False)]
