_base_ = __import__('mmloss_ext').stock_config(
    'mmseg::stdc/stdc1_in1k-pre_4xb12-80k_cityscapes-512x1024.py'
)
custom_imports = dict(imports=['mmloss_ext'])
default_hooks = dict(fused_loss=dict(type='FusedLossHook'))

# OHEMPixelSampler with CrossEntropyLoss, which divides by all pixels.
ohem = dict(type='OhemCELoss', thresh=0.7, min_kept=10000, divisor='all', loss_name='loss_ce')
# The detail head's Dice loss uses a different formula, so it is not replaced.
detail_losses = [dict(type='PixelCrossEntropyLoss', use_sigmoid=True), dict(type='DiceLoss')]
model = dict(
    decode_head=dict(sampler=None, loss_decode=dict(ohem, _delete_=True)),
    auxiliary_head=[
        dict(_base_.model.auxiliary_head[0], sampler=None, loss_decode=ohem),
        dict(_base_.model.auxiliary_head[1], sampler=None, loss_decode=ohem),
        dict(_base_.model.auxiliary_head[2], loss_decode=detail_losses),
    ],
)
