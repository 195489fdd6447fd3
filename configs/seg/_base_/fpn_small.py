# A segmentor that trains on a CPU: two stages of ResNet-18 under a 32-channel FPN.
_base_ = __import__('mmloss_ext').stock_config('mmseg::_base_/default_runtime.py')
custom_imports = dict(imports=['mmloss_ext'])

model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size_divisor=8,
    ),
    backbone=dict(
        type='ResNet',
        depth=18,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(0, 1),
        frozen_stages=2,
        init_cfg=dict(type='Pretrained', checkpoint='hfhub://timm/resnet18.a1_in1k'),
    ),
    neck=dict(type='FPN', in_channels=[64, 128], out_channels=32, num_outs=2),
    decode_head=dict(
        type='FPNHead',
        in_channels=[32, 32],
        in_index=[0, 1],
        feature_strides=[4, 8],
        channels=32,
        dropout_ratio=0.0,
        norm_cfg=dict(type='BN'),
        loss_decode=dict(type='PixelCrossEntropyLoss'),
    ),
    test_cfg=dict(mode='whole'),
)

optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='AdamW', lr=0.01, weight_decay=0.01))
param_scheduler = dict(type='PolyLR', power=0.9, by_epoch=False)
train_cfg = dict(type='IterBasedTrainLoop', max_iters=200, val_interval=200)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
val_evaluator = dict(type='IoUMetric')
test_evaluator = val_evaluator
auto_scale_lr = dict(base_batch_size=2)
randomness = dict(seed=0)
env_cfg = dict(dist_cfg=dict(backend='gloo'))
default_hooks = dict(
    fused_loss=dict(type='FusedLossHook'),
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=200),
)
