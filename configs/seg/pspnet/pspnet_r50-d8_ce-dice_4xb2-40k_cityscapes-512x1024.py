_base_ = './pspnet_r50-d8_ce_4xb2-40k_cityscapes-512x1024.py'

model = dict(
    decode_head=dict(loss_decode=[dict(type='PixelCrossEntropyLoss'), dict(type='SoftDiceLoss')])
)
