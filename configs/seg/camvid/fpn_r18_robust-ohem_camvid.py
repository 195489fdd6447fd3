_base_ = './fpn_r18_ce_camvid.py'

model = dict(
    decode_head=dict(
        sampler=dict(type='HardPixelSampler', noisy_labels=True),
        loss_decode=[
            dict(type='PixelCrossEntropyLoss', divisor='kept'),
            dict(type='SoftDiceLoss', loss_weight=2.0),
        ],
    )
)
