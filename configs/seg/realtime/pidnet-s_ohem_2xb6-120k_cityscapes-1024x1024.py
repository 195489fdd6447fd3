_base_ = __import__('mmloss_ext').stock_config(
    'mmseg::pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes.py'
)
custom_imports = dict(imports=['mmloss_ext'])
default_hooks = dict(fused_loss=dict(type='FusedLossHook'))

# OhemCrossEntropy counts min_kept over the whole batch.
ohem = dict(
    type='OhemCELoss',
    thresh=0.9,
    min_kept=131072,
    min_kept_per='batch',
    class_weight=_base_.class_weight,
)
model = dict(
    decode_head=dict(
        loss_decode=[
            dict(type='PixelCrossEntropyLoss', class_weight=_base_.class_weight, loss_weight=0.4),
            ohem,
            dict(type='BoundaryLoss', loss_weight=20.0),
            ohem,
        ]
    )
)
