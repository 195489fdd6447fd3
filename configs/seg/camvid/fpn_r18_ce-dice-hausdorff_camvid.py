_base_ = './fpn_r18_ce_camvid.py'

# The loss is in squared pixels, so it needs a small loss_weight.
hausdorff = dict(type='HausdorffDTLoss', loss_weight=0.01)
model = dict(
    decode_head=dict(
        loss_decode=[dict(type='PixelCrossEntropyLoss'), dict(type='SoftDiceLoss'), hausdorff]
    )
)
