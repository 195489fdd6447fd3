_base_ = __import__('mmloss_ext').stock_config(
    'mmseg::ddrnet/ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024.py'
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
model = dict(decode_head=dict(loss_decode=[ohem, dict(ohem, loss_weight=0.4)]))
