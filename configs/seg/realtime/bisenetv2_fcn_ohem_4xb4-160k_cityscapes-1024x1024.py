# The stock 'ohem' config misspells `model` and so has no sampler. This is the intended recipe.
_base_ = __import__('mmloss_ext').stock_config(
    'mmseg::bisenetv2/bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024.py'
)
custom_imports = dict(imports=['mmloss_ext'])
default_hooks = dict(fused_loss=dict(type='FusedLossHook'))

# OHEMPixelSampler with CrossEntropyLoss, which divides by all pixels.
ohem = dict(type='OhemCELoss', thresh=0.7, min_kept=10000, divisor='all', loss_name='loss_ce')
model = dict(
    decode_head=dict(loss_decode=dict(ohem, _delete_=True)),
    auxiliary_head=[dict(head, loss_decode=ohem) for head in _base_.model.auxiliary_head],
)
