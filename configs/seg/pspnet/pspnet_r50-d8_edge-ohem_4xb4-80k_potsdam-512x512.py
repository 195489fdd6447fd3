_base_ = __import__('mmloss_ext').stock_config(
    'mmseg::pspnet/pspnet_r50-d8_4xb4-80k_potsdam-512x512.py'
)
custom_imports = dict(imports=['mmloss_ext'])
default_hooks = dict(fused_loss=dict(type='FusedLossHook'))

model = dict(
    decode_head=dict(loss_decode=dict(_delete_=True, type='EdgeOhemCELoss')),
    auxiliary_head=dict(
        loss_decode=dict(_delete_=True, type='PixelCrossEntropyLoss', loss_weight=0.4)
    ),
)
