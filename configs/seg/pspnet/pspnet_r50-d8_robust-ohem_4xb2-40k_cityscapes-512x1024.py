_base_ = './pspnet_r50-d8_ce_4xb2-40k_cityscapes-512x1024.py'

model = dict(
    decode_head=dict(
        sampler=dict(type='HardPixelSampler', noisy_labels=True),
        loss_decode=[
            dict(type='PixelCrossEntropyLoss', divisor='kept'),
            dict(type='SoftDiceLoss', loss_weight=2.0),
        ],
    )
)
