_base_ = './fpn_r18_ce_camvid.py'

# An empty prediction minimizes this loss by itself, so its weight increases during training.
boundary = dict(type='BoundaryDistanceLoss', loss_weight=dict(first=0.01, last=1.0))
model = dict(
    decode_head=dict(
        loss_decode=[dict(type='PixelCrossEntropyLoss'), dict(type='SoftDiceLoss'), boundary]
    )
)
