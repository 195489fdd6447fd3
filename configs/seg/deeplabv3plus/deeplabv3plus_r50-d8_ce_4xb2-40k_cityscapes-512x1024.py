_base_ = __import__('mmloss_ext').stock_config(
    'mmseg::deeplabv3plus/deeplabv3plus_r50-d8_4xb2-40k_cityscapes-512x1024.py'
)
custom_imports = dict(imports=['mmloss_ext'])
default_hooks = dict(fused_loss=dict(type='FusedLossHook'))

cross_entropy = dict(_delete_=True, type='PixelCrossEntropyLoss')
model = dict(
    decode_head=dict(loss_decode=cross_entropy),
    auxiliary_head=dict(loss_decode=dict(cross_entropy, loss_weight=0.4)),
)
